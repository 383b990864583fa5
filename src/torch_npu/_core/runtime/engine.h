// The engine: the PyTorch backend (CPU or CUDA) whose memory and kernels stand in for the chip's.
// It is reached through PyTorch's virtual interfaces only, so one build serves both.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StreamGuard.h>

namespace npu {

constexpr auto kNPU = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

struct Engine {
  c10::DeviceType type = c10::kCPU;

  bool is_cpu() const { return type == c10::kCPU; }
  c10::Device device(c10::DeviceIndex npu) const;
  c10::Stream stream(c10::Stream npu) const;
  c10::DispatchKeySet keys(c10::DispatchKeySet npu) const;
  c10::Allocator* allocator() const;
  at::DataPtr allocate(size_t nbytes, c10::DeviceIndex npu) const;
  // A tensor over memory that something else keeps alive.
  at::Tensor borrow(void* data, at::IntArrayRef sizes, at::IntArrayRef strides,
                    at::ScalarType dtype, c10::DeviceIndex npu) const;
};

extern Engine engine;

// While it lives, this thread's engine calls work for one npu device: on its stream, with memory
// from our pool, and out of autocast's reach.
class EngineScope {
 public:
  explicit EngineScope(c10::DeviceIndex npu);
  ~EngineScope();

 private:
  c10::impl::ExcludeDispatchKeyGuard no_autocast_;
  c10::OptionalStreamGuard stream_;
  c10::DeviceIndex& innermost_;  // this thread's
  c10::DeviceIndex outer_;
};

// The device of the innermost EngineScope, or -1.
c10::DeviceIndex scoped_device();

inline bool on_npu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone();
}

}  // namespace npu
