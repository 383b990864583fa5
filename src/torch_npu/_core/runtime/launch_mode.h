// Whether a thread's work runs at once, or is kept for later: by a graph, or by a stream that waits.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/engine.h"

namespace npu::graphs {

// What the allocator and the streams need of a capture. bridge/recorder.cpp has the rest.
struct Capture {
  virtual at::DataPtr allocate(size_t nbytes, c10::DeviceIndex device) = 0;
  // `change` would give the storage other memory. Returns whether it has been called.
  virtual bool move(const c10::Storage& storage, c10::function_ref<void()> change) = 0;
  virtual void refuse_wait(const std::string& what) = 0;
  // Work for each replay, at this point of the graph.
  virtual void add_chore(const char* name, c10::DeviceIndex device, std::function<void()> work) = 0;

  // How far a replay will have moved each generator's state by now.
  std::unordered_map<std::shared_ptr<void>, uint64_t> generator_offsets;

 protected:
  ~Capture() = default;
};

struct LaunchMode {
  Capture* capture = nullptr;
  bool updating = false;  // between graph_task_update_begin and graph_task_update_end
  bool direct = false;    // the emulator's own work, which runs at once whatever the rest says
  bool unbooked = false;  // new memory is scratch space, which a chip would not need
};

inline thread_local LaunchMode launch_mode;
// Captures, updates and waiting streams in the whole process. Ordinary calls look no further.
inline std::atomic<int> reasons_to_defer = 0;

inline Capture* current_capture() { return launch_mode.direct ? nullptr : launch_mode.capture; }

// While it lives, this thread's work runs at once.
class Direct {
 public:
  enum Memory { kBooked, kUnbooked };

  explicit Direct(Memory memory = kBooked)
      : direct_(std::exchange(launch_mode.direct, true)),
        unbooked_(std::exchange(launch_mode.unbooked, memory == kUnbooked)) {}
  ~Direct() { launch_mode.direct = direct_, launch_mode.unbooked = unbooked_; }

 private:
  bool direct_, unbooked_;
};

}  // namespace npu::graphs
