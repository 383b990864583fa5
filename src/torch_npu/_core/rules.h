// The chip's rules that every allocation or call must meet. Python sets them.
#pragma once

#include "engine.h"

namespace npu {

struct Rules {
  // For each dtype, why the chip refuses it. Empty where it does not.
  std::array<std::string, size_t(at::ScalarType::NumOptions)> dtype_refusals;
  bool casts_double_to_float = false;
  bool refuses_channels_last = false;
  bool refuses_absent_kernels = false;
  bool allow_internal_format = false;
  // Gives a new result the private format of an input, where it can hold it.
  std::function<at::Tensor(const at::Tensor& result, const at::Tensor& input)> inherit_format;

  void check_dtype(at::ScalarType dtype) const {
    const auto& refusal = dtype_refusals[size_t(dtype)];
    TORCH_CHECK(refusal.empty(), refusal);
  }
};

inline Rules& rules = *new Rules;  // never destroyed: it holds a Python function

}  // namespace npu
