// What `npu-emulator check` hears from the rest of the core.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <optional>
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
  bool bypassed = false;  // code that is no operator may have written to it
  // Set if it was made or grown as raw bytes: how many had values, and the session's number for
  // the line that asked.
  std::optional<std::pair<size_t, int>> fresh;
};

struct Listener {
  // Work was put in order. A null event, or a stream of -1, plays no part in the action.
  virtual void ordered(const char* action, void* event, c10::DeviceIndex, c10::StreamId) = 0;
  // A storage is getting this memory, of which only the first `kept` bytes have values.
  virtual void allocated(const c10::DataPtr& data, size_t kept) = 0;
  // This memory is being handed to code that no operator describes.
  virtual void bypassed(const c10::DataPtr& data) = 0;
};

inline std::atomic<Listener*> listener = nullptr;  // null unless a check is running

inline c10::DataPtr noted_as_fresh(c10::DataPtr data, size_t kept = 0) {
  if (auto* told = listener.load()) told->allocated(data, kept);
  return data;
}

inline void note_bypass(const c10::DataPtr& data) {
  if (auto* told = listener.load()) told->bypassed(data);
}

}  // namespace npu
