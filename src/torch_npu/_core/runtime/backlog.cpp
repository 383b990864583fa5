#include "runtime/backlog.h"

#include <condition_variable>
#include <deque>

#include "runtime/guard.h"
#include "runtime/listener.h"
#include "runtime/watch.h"

namespace npu::graphs {
namespace {

struct Backlog {
  std::deque<Step> steps;
  bool running = false;  // some thread is in the step before these
};

// Steps hold Python objects, so none is run or destroyed under the mutex.
struct Streams {
  std::mutex mutex;
  std::condition_variable changed;
  std::unordered_map<c10::Stream, Backlog> backlogs;
  std::unordered_map<void*, std::shared_ptr<Signal>> events;  // those recorded behind a backlog

  void close(c10::Stream stream) {
    backlogs.erase(stream);
    --reasons_to_defer;
    if (backlogs.empty()) events.clear();
  }
};

Streams& streams = *new Streams;

bool try_to_pass(const Step& step) {
  if (step.sets) step.sets->is_set = true;
  if (!step.awaits) return true;
  return step.awaits->stays_set ? step.awaits->is_set.load() : step.awaits->is_set.exchange(false);
}

void perform(const Step& step, c10::Stream stream) {
  if (step.work) {
    c10::StreamGuard guard(stream);
    return step.work();
  }
  if (auto* check = listener.load()) {
    check->ordered(step.sets ? "record" : "wait", (step.sets ? step.sets : step.awaits).get(),
                   stream.device_index(), stream.id());
  }
}

// After an error, leaves the signals as if the steps had run, so that the next replay is in step.
template <class Steps>
void skip(const Steps& steps) {
  for (const auto& step : steps) try_to_pass(step);
}

// Runs one step of any backlog that can go on.
bool advance() {
  Step step;
  std::deque<Step> dropped;
  std::unique_lock lock(streams.mutex);
  auto found = std::ranges::find_if(streams.backlogs, [](const auto& entry) {
    return !entry.second.running && try_to_pass(entry.second.steps.front());
  });
  if (found == streams.backlogs.end()) return false;
  auto stream = found->first;
  auto& backlog = found->second;
  step = std::move(backlog.steps.front());
  backlog.steps.pop_front();
  backlog.running = true;
  lock.unlock();

  std::exception_ptr error;
  try {
    Direct direct;
    perform(step, stream);
    // The next step may release a stream, or the host, that the GPU does not order after this one.
    if (!engine.is_cpu()) engine.stream(stream).synchronize();
  } catch (...) {
    error = std::current_exception();
  }

  lock.lock();
  backlog.running = false;
  if (error) {
    dropped.swap(backlog.steps);
    skip(dropped);
  }
  if (backlog.steps.empty()) streams.close(stream);
  streams.changed.notify_all();
  lock.unlock();
  if (error) std::rethrow_exception(error);
  return true;
}

bool nothing_is_deferred() { return reasons_to_defer == 0 || launch_mode.direct; }

std::shared_ptr<Signal> signal_of(void* event) {
  if (nothing_is_deferred()) return nullptr;
  std::lock_guard lock(streams.mutex);
  auto found = streams.events.find(event);
  return found == streams.events.end() ? nullptr : found->second;
}

// `is_over` is called under the mutex.
void finish(const std::string& what, std::function<bool()> is_over) {
  if (nothing_is_deferred()) return;
  if (auto* capture = current_capture()) capture->refuse_wait(what);
  if (std::lock_guard lock(streams.mutex); is_over()) return;
  host.wait(what, [is_over](double seconds) {
    while (advance()) {}
    std::unique_lock lock(streams.mutex);
    return streams.changed.wait_for(lock, std::chrono::duration<double>(seconds), is_over);
  });
}

}  // namespace

void launch(c10::Stream stream, std::span<const Step> steps) {
  if (watch.applies()) watch.check_running(stream.device_index());
  for (; !steps.empty(); steps = steps.subspan(1)) {
    std::unique_lock lock(streams.mutex);
    if (streams.backlogs.contains(stream) || !try_to_pass(steps.front())) {
      auto [entry, is_new] = streams.backlogs.try_emplace(stream);
      entry->second.steps.insert(entry->second.steps.end(), steps.begin(), steps.end());
      reasons_to_defer += is_new;
      break;
    }
    lock.unlock();
    try {
      perform(steps.front(), stream);
    } catch (...) {
      skip(steps.subspan(1));
      throw;
    }
  }
  while (advance()) {}
}

bool has_backlog(c10::Stream stream) {
  if (nothing_is_deferred()) return false;
  std::lock_guard lock(streams.mutex);
  return streams.backlogs.contains(stream);
}

bool postpones() {
  if (nothing_is_deferred() || current_capture()) return false;
  return launch_mode.updating || has_backlog(current_stream(resolve_device(-1)));
}

void record_event(void* event, c10::Stream stream) {
  if (nothing_is_deferred()) return;
  std::unique_lock lock(streams.mutex);
  auto found = streams.backlogs.find(stream);
  if (found == streams.backlogs.end()) {
    streams.events.erase(event);
    return;
  }
  auto& signal = streams.events[event] = std::make_shared<Signal>();
  signal->stays_set = true;
  found->second.steps.push_back({.sets = signal});
}

void await_event(void* event, c10::Stream stream) {
  if (auto signal = signal_of(event)) launch(stream, std::array{Step{.awaits = signal}});
}

bool is_reached(void* event) {
  auto signal = signal_of(event);
  return !signal || signal->is_set;
}

void finish_event(const std::string& what, void* event) {
  auto signal = signal_of(event);
  finish(what, [signal] { return !signal || signal->is_set; });
  if (auto* check = listener.load(); check && signal) check->ordered("finish_event", signal.get(), -1, -1);
}

void finish_stream(const std::string& what, c10::Stream stream) {
  finish(what, [stream] { return !streams.backlogs.contains(stream); });
}

void finish_device(const std::string& what, c10::DeviceIndex device) {
  finish(what, [device] {
    return std::ranges::none_of(streams.backlogs, [&](const auto& entry) {
      return entry.first.device_index() == device;
    });
  });
}

std::vector<std::shared_ptr<Signal>> awaited_signals() {
  std::vector<std::shared_ptr<Signal>> signals;
  std::lock_guard lock(streams.mutex);
  for (const auto& [stream, backlog] : streams.backlogs) {
    if (backlog.running) return {};
    const auto& signal = backlog.steps.front().awaits;
    if (!signal || signal->is_set) return {};
    signals.push_back(signal);
  }
  return signals;
}

void set_signal(Signal& signal) {
  signal.is_set = true;
  while (advance()) {}
}

void drop_backlogs() {
  std::vector<std::deque<Step>> dropped;
  std::lock_guard lock(streams.mutex);
  for (auto next = streams.backlogs.begin(); next != streams.backlogs.end();) {
    auto& [stream, backlog] = *next++;
    skip(dropped.emplace_back(std::exchange(backlog.steps, {})));
    if (!backlog.running) streams.close(stream);
  }
  streams.changed.notify_all();
}

}  // namespace npu::graphs
