// The CPU engine's memory: a bounded cache of large blocks.
#pragma once

namespace npu {

// Wraps PyTorch's CPU allocator, so that it serves an EngineScope from the pool.
void install_pool();
void release_pool();

}  // namespace npu
