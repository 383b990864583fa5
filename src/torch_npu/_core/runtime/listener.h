// What `npu-emulator check` hears from the rest of the core.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <string>

namespace npu {

// What a check notes on a storage.
struct Notes {
  struct Use {
    uint64_t tick = 0;
    int64_t offset = 0, nbytes = 0;  // bytes that it certainly touched
    const std::string* op = nullptr;
  };
  Use last_read, last_write;  // kept only while the program has used no stream but the default
  bool may_hold_garbage = false;
};

struct Listener {
  // Work was put in order. A null event, or a stream of -1, plays no part in the action.
  virtual void ordered(const char* action, void* event, c10::DeviceIndex, c10::StreamId) = 0;
};

inline std::atomic<Listener*> listener = nullptr;  // null unless a check is running

}  // namespace npu
