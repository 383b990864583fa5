// Gives a call its results without letting it take effect.
//
// A chip's host code works out shapes and leaves the kernel for later. Our kernels do both at once,
// so a capture runs them, on stand-ins for whatever memory is older than it is.
#pragma once

#include "bridge/task.h"

namespace npu::graphs {

// What the caller gets. Written arguments have been resized as the kernel would resize them.
struct Outcome {
  Stack results;
  std::vector<at::Tensor> parts;  // as in Task::results
  std::optional<at::Generator> drawn_from = {};  // its state before, if the kernel moved a generator
};

class Rehearsal {
 public:
  // Memory that `capture` allocated is written as it is.
  explicit Rehearsal(uint64_t capture) : capture_(capture) {}

  // Runs the kernel. Later calls see what it wrote, so that computed indices are valid.
  Outcome run(const Kernel& kernel, const Stack& arguments);

 private:
  c10::Storage stand_in(const c10::Storage& storage, bool written);

  const uint64_t capture_;
  // Each is a pinned storage, and its copy with the writes so far.
  std::unordered_map<const c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> shadows_;
};

// The npu generator that the call would draw from.
at::Generator generator_of(const Kernel& kernel, const Stack& arguments);

// Runs nothing, and asks the meta kernel. Empty if that is missing or refuses.
std::optional<Outcome> predict(const Kernel& kernel, const Stack& arguments);

}  // namespace npu::graphs
