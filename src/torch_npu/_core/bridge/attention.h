// Lets the engine choose the kernel for scaled_dot_product_attention.
#pragma once

namespace npu {

void install_attention();

}  // namespace npu
