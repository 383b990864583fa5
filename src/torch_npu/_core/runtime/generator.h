// Random numbers: a (seed, offset) pair for each generator, as on the chip.
#pragma once

#include <ATen/core/Generator.h>

#include "runtime/engine.h"

namespace npu {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

// An engine generator for one operator, which moves the npu generator on.
at::Generator derive_generator(const std::optional<at::Generator>& given, c10::DeviceIndex device);

// A capture leaves generators where they are, and only counts how far each replay will move them.
void count_captured_draw(const at::Generator& generator, uint64_t amount);

// Some accelerator kernels take no generator and draw from their default one. While this lives,
// that one is derived from the npu's; afterwards it is as it was.
class BorrowedGenerator {
 public:
  explicit BorrowedGenerator(c10::DeviceIndex device);
  ~BorrowedGenerator();

 private:
  std::unique_lock<std::recursive_mutex> lock_;
  at::Generator ours_, theirs_;
  uint64_t seed_, offset_;
};

}  // namespace npu
