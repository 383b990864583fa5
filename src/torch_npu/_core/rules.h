// The chip's rules that every allocation or call must meet. Python sets them.
#pragma once

#include "engine.h"
#include "listener.h"

namespace npu {

struct Rules {
  // For each dtype, why the chip refuses it. Empty where it does not.
  std::array<std::string, size_t(at::ScalarType::NumOptions)> dtype_refusals;
  bool casts_double_to_float = false;
  bool refuses_channels_last = false;
  bool refuses_absent_kernels = false;
  bool has_kernel_limits = false;  // fallbacks to the host, complex indexing, copies above rank 8
  bool refuses_fallback = false;
  bool allow_internal_format = false;
  // Gives a new result the private format of an input, where it can hold it.
  std::function<at::Tensor(const at::Tensor& result, const at::Tensor& input)> inherit_format;

  void check_dtype(at::ScalarType dtype) const {
    const auto& refusal = dtype_refusals[size_t(dtype)];
    if (!refusal.empty()) refuse("dtype", refusal);
  }
};

// Set inside a kernel of PyTorch's that stands in for one of the vendor's own.
inline thread_local bool in_reused_kernel = false;

inline Rules& rules = *new Rules;  // never destroyed: it holds a Python function

}  // namespace npu
