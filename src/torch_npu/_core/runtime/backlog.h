// Streams that wait. Work runs as it is launched, until its stream comes to a signal that is not set.
// The rest is then the stream's backlog, which the thread that sets the signal runs.
#pragma once

#include <span>

#include "runtime/launch_mode.h"

namespace npu::graphs {

struct Signal {
  bool stays_set = false;   // otherwise a wait clears it
  bool for_update = false;  // only NPUGraph.update sets it
  bool waived = false;      // for Python: a wait for it has been given up before
  std::atomic<bool> is_set = false;
};

// Exactly one field is set.
struct Step {
  std::function<void()> work = {};
  std::shared_ptr<Signal> awaits = {}, sets = {};
};

// What needs Python. python/graphs.cpp fills it in.
struct Host {
  // Returns whether the wait is over, after at most so many seconds.
  using Poll = std::function<bool(double seconds)>;
  // Polls until the wait is over, or throws.
  std::function<void(const std::string& what, Poll)> wait;
  // Drops the exception that is being handled. False for one that must go on, such as Ctrl-C's.
  std::function<bool()> dismiss_error;
};

inline Host& host = *new Host;  // never destroyed: it holds Python functions

void launch(c10::Stream stream, std::span<const Step> steps);
bool has_backlog(c10::Stream stream);
// Whether this thread's next operator will not run now, and not be rehearsed for a capture either.
bool postpones();

// An ordinary event is reached when the backlog before it has run.
void record_event(void* event, c10::Stream stream);
void await_event(void* event, c10::Stream stream);
bool is_reached(void* event);

// The host waits. `what` names the call, for an error.
void finish_event(const std::string& what, void* event);
void finish_stream(const std::string& what, c10::Stream stream);
void finish_device(const std::string& what, c10::DeviceIndex device);

// What the streams wait for. Empty while any of them is running.
std::vector<std::shared_ptr<Signal>> awaited_signals();
// Sets a signal from the host, behind no stream.
void set_signal(Signal& signal);
void drop_backlogs();

}  // namespace npu::graphs
