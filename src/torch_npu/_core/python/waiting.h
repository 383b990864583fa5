// Waiting for other ranks in ways that a signal can end.
#pragma once

#include <atomic>

namespace npu {

// On the main thread, runs Python's signal handlers, and throws what they raise.
void run_signal_handlers();
// PyTorch waits for a future where no handler runs. These are the ones that calls have yet to complete.
inline std::atomic<int> pending_futures = 0;

}  // namespace npu
