// Lets the engine choose the kernel for scaled_dot_product_attention, and spares Python the calls
// that repeat one which it has sent to the fused kernel.
#pragma once

#include <c10/core/DispatchKey.h>

namespace npu {

void install_attention();
// Serves `key` with the Python kernel that lies under `python_key`.
void front_attention(c10::DispatchKey key, c10::DispatchKey python_key);
// For that kernel to call: this thread's next calls of the same shapes, strides and dtypes need only
// PyTorch's own composite, with this `enable_gqa`, and a contiguous result.
void repeat_attention(bool enable_gqa);

}  // namespace npu
