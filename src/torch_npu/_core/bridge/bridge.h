// The one boxed kernel behind nearly every operator: check devices, unpack, run our kernel or the
// engine's, adopt the results.
#pragma once

#include <bitset>

#include "bridge/alerts.h"
#include "bridge/launcher.h"

namespace npu {

// Python kernels that want engine tensors are registered under this otherwise unused key.
constexpr auto kPythonKernelKey = c10::DispatchKey::PrivateUse2;

// How one operator crosses the bridge. _ops/bridge.py explains the chosen fields.
struct Route {
  using Positions = std::bitset<128>;

  explicit Route(const c10::OperatorHandle& op);

  // Read from the schema.
  Positions written;
  int device_argument = -1, dtype_argument = -1, generator_argument = -1, alpha_argument = -1;
  bool draws_from_default_generator = false, makes_new_results = true;
  bool cpu_only = false;  // the engine is a GPU and has no kernel, so tensors visit the host

  // Chosen by Python.
  Positions host_arguments, host_scalars, float32_arguments, float32_results, blocked_arguments;
  bool widens_float16 = false, widens_bfloat16 = false;
  bool widens_for_scalars = false;
  int rows_argument = -1, flag_argument = -1;
  bool inherits_format = true, python_kernel = false, python_retry = false, python_on_npu = false;
  std::optional<c10::DispatchKey> mixed_devices, for_parts;
  bool absent_on_chip = false, reads_requires_grad = false;
  bool falls_back = false;
  std::shared_ptr<Launcher> launcher;
  int64_t smallest_planned = 0;

  const Alert* alert = nullptr;  // only for dense tensors, and operators that are bridged by name
};

void install_bridge_fallback();
void register_bridge(const c10::OperatorHandle& op, c10::DispatchKey key, Route route);

}  // namespace npu
