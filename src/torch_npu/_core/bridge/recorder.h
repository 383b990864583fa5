// Graphs. Kernels are recorded where they are launched, so nothing above them runs at a replay.
#pragma once

#include "bridge/task.h"
#include "runtime/backlog.h"
#include "runtime/graph_pool.h"

namespace npu::graphs {

// Tasks in a row, which an update replaces as a whole.
class TaskGroup {
 public:
  using Tasks = std::shared_ptr<const std::vector<Task>>;

  Tasks tasks() const;
  void replace(Tasks tasks);

 private:
  mutable std::mutex mutex_;
  Tasks tasks_;
};

struct Graph {
  // One operator, whose arguments NPUGraph.update can change, and what a replay waits for before it.
  struct Updatable {
    std::shared_ptr<TaskGroup> group;
    std::shared_ptr<Signal> signal;
  };
  std::vector<Step> steps;
  std::vector<Updatable> updatable;
  std::vector<std::shared_ptr<TaskGroup>> groups;  // those of the steps
};

bool would_defer(c10::DeviceIndex device);
// Whether a kernel that is launched on the device's current stream must go through `defer`.
inline bool defers(c10::DeviceIndex device) {
  return C10_UNLIKELY(reasons_to_defer.load(std::memory_order_relaxed)) && would_defer(device);
}
// Keeps the call for later, and replaces the last `count` values by its results, which hold nothing
// yet. Returns false if the caller is to run the kernel now after all.
bool defer(const Kernel& kernel, Stack& stack, size_t count);
// The same for steps that are ready.
void submit(c10::Stream stream, std::span<const Step> steps);

// What runtime/watch.h asks for, before an operator's kernel. `waits` if it does so whatever its arguments.
void watch_launch(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments, c10::DeviceIndex device, bool waits);

// The padding of a private format, in a pool's memory, must be zeroed again at each replay.
void zero_at_replay(const at::Tensor& tensor);
// Points the capture's tasks so far at `to` instead of `from`. False if it cannot stand for it.
bool redirect(const at::Tensor& from, const at::Tensor& to);
// What a task keeps of an argument that it reads.
at::Tensor kept_for_reading(const Kernel& kernel, const at::Tensor& tensor);

// These act on the calling thread. Python checks that they come in a valid order.
void begin_capture(std::shared_ptr<GraphPool> pool, std::vector<std::string> updatable_operators);
std::shared_ptr<Graph> end_capture();
void begin_group();
std::shared_ptr<TaskGroup> end_group();
// The same for a group that a replay waits at, until NPUGraph.update. Returns its place in `updatable`.
void begin_updatable();
size_t end_updatable();
void begin_update(c10::Stream stream);
// False, and nothing changes, if the update launched no kernel for a group that has some.
bool end_update(std::shared_ptr<TaskGroup> group);

}  // namespace npu::graphs
