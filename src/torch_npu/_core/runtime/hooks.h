// What PyTorch asks of an accelerator by name: generators, pinned memory, storage resizing.
#pragma once

namespace npu {

void install_hooks();

}  // namespace npu
