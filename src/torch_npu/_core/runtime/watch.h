// What a program can ask to be checked at each launch: set_sync_debug_mode, and fault recovery.
#pragma once

#include "runtime/allocator.h"
#include "runtime/launch_mode.h"

namespace npu {

struct Watch {
  enum SyncMode { kQuiet, kWarn, kError };

  std::atomic<bool> is_on = false;  // once any of the rest has been set. Ordinary calls look no further.
  std::atomic<int> sync_mode = kQuiet;
  std::atomic<bool> refuses_unsafe = false;
  std::array<std::atomic<bool>, kMaxDevices> stopped = {};

  // The emulator's own work is exempt.
  bool applies() const {
    return C10_UNLIKELY(is_on.load(std::memory_order_relaxed)) && !graphs::launch_mode.direct &&
           scoped_device() < 0;
  }

  void check_running(c10::DeviceIndex device) const {
    TORCH_CHECK(!stopped[device], "FORCE STOP: npu:", int(device),
                " was stopped by stop_device. Call restart_device before using it again.");
  }

  void check_safe(const at::Tensor& tensor) const {
    if (!refuses_unsafe || !on_npu(tensor) || !tensor.has_storage()) return;
    const auto* block = block_of(tensor.storage().data_ptr());
    TORCH_CHECK(!block || !block->unsafe, "There is unsafe data in the input tensor. It was made "
                "before restart_device, so fill it again with copy_.");
  }

  void notice_sync(const std::string& what) const {
    TORCH_CHECK(sync_mode != kError, "called a synchronizing NPU operation: ", what);
    if (sync_mode == kWarn) TORCH_WARN("called a synchronizing NPU operation: ", what);
  }
};

inline constinit Watch watch;

}  // namespace npu
