// The operators that make, view, resize and copy storage, which cannot go through aliases.
#pragma once

#include "allocator.h"

namespace npu {

void install_factories();

at::Tensor empty_strided_on(c10::DeviceIndex device, at::IntArrayRef sizes, at::IntArrayRef strides,
                            at::ScalarType dtype);
at::Tensor empty_with_layout(std::shared_ptr<const Layout> layout, at::ScalarType dtype,
                             c10::DeviceIndex device);

}  // namespace npu
