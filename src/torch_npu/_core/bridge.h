// The one boxed kernel behind nearly every operator: check devices, unpack, run our kernel or the
// engine's, adopt the results.
#pragma once

#include <bitset>

#include "launcher.h"

namespace npu {

// Python kernels that want engine tensors are registered under this otherwise unused key.
constexpr auto kPythonKernelKey = c10::DispatchKey::PrivateUse2;

// How one operator crosses the bridge. `bridge` in _ops/bridge.py explains the chosen fields.
struct Route {
  using Positions = std::bitset<128>;

  explicit Route(const c10::OperatorHandle& op);

  // Read from the schema.
  Positions written;
  int device_argument = -1, dtype_argument = -1, generator_argument = -1;
  bool draws_from_default_generator = false;

  // Chosen by Python.
  Positions host_arguments, float32_results;
  bool widens_float16 = false, widens_bfloat16 = false;
  int rows_argument = -1;
  bool inherits_format = true, python_kernel = false;
  std::shared_ptr<Launcher> launcher;
};

void install_bridge_fallback();
void register_bridge(const c10::OperatorHandle& op, c10::DispatchKey key, Route route);

}  // namespace npu
