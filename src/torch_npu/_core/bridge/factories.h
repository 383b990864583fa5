// The operators that make, view and resize storage, which cannot go through aliases.
#pragma once

#include "bridge/dispatch.h"
#include "runtime/allocator.h"

namespace npu {

void install_factories();
// Where PyTorch's own composites and gradient formulas ask for something, the chip runs other code.
bool user_is_asking();
// Serves `key` with the kernel that PyTorch has under `source`, on the npu tensors themselves. The
// chip's rules about float64 and channels_last are for the user's calls, so they are off inside it.
void reuse_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, c10::DispatchKey source);

at::Tensor empty_strided_on(c10::DeviceIndex device, at::IntArrayRef sizes, at::IntArrayRef strides,
                            at::ScalarType dtype);
at::Tensor empty_with_layout(std::shared_ptr<const Layout> layout, at::ScalarType dtype,
                             c10::DeviceIndex device, Lanes lanes = kZeroLanes);

}  // namespace npu
