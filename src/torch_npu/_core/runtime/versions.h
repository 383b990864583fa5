// Every difference between the C++ interfaces of torch 2.7.1 and later. _versions.py has Python's.
//
// The rest of the core is written for the newest torch. Where an older one lacks a virtual
// function, a base class here declares it, and PyTorch simply never calls it.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#if __has_include(<torch/headeronly/version.h>)
#include <torch/headeronly/version.h>
#else
#include <torch/csrc/api/include/torch/version.h>
#endif

#define NPU_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

#if __has_include(<torch/csrc/jit/serialization/pickler_helper.h>)
#include <torch/csrc/jit/serialization/pickler_helper.h>
#else
#include <torch/csrc/jit/serialization/pickler.h>
#endif

#if NPU_TORCH_SINCE(10)
#include <torch/csrc/stable/c/shim.h>
#else
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#endif

namespace npu::versions {

// The settings refuse the CUDA engine on a torch that would come here.
[[noreturn]] inline void no_cuda_engine() {
  C10_THROW_ERROR(NotImplementedError, "The CUDA engine needs torch 2.11 or newer.");
}

// Devices.

#if NPU_TORCH_SINCE(10)
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  virtual bool lacks_dtype(size_t dtype) const = 0;

  c10::DeviceCapability getDeviceCapability(c10::Device) const override {
    c10::DeviceCapability capability;  // starts with every dtype
    for (size_t dtype = 0; dtype < c10::NUMBER_OF_DEVICE_CAPABILITIES; ++dtype) {
      capability.capability_data.capability_bits &= ~(uint64_t{lacks_dtype(dtype)} << dtype);
    }
    return capability;
  }
};
#else
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  virtual bool lacks_dtype(size_t dtype) const = 0;
};
#endif

inline void* native_handle(const c10::Stream& stream) {
#if NPU_TORCH_SINCE(11)
  return c10::impl::getDeviceGuardImpl(stream.device_type())->getStreamNativeHandle(stream);
#else
  no_cuda_engine();
#endif
}

// Memory.

#if NPU_TORCH_SINCE(9)
using MempoolId = c10::MempoolId_t;
using c10::getDeviceAllocator;

struct DeviceAllocator : c10::DeviceAllocator {
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) = 0;  // PyTorch's from 2.10
};
#else
using MempoolId = std::pair<unsigned long long, unsigned long long>;

struct DeviceAllocator : c10::Allocator {
  virtual bool initialized() = 0;
  virtual void emptyCache(MempoolId = {}) = 0;
  virtual void recordStream(const c10::DataPtr&, c10::Stream) = 0;
  virtual c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) = 0;
  virtual void resetAccumulatedStats(c10::DeviceIndex) = 0;
  virtual void resetPeakStats(c10::DeviceIndex) = 0;
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) = 0;
};

inline DeviceAllocator* getDeviceAllocator(c10::DeviceType type) {
  if (type != c10::kPrivateUse1) no_cuda_engine();
  return static_cast<DeviceAllocator*>(c10::GetAllocator(type));
}
#endif

#if NPU_TORCH_SINCE(8)
using at::getHostAllocator;
using at::HostAllocator;
using at::setHostAllocator;
#else
struct HostAllocator : c10::Allocator {
  virtual bool record_event(void*, void*, c10::Stream) = 0;
  virtual void empty_cache() = 0;
  virtual at::HostStats get_stats() = 0;
  virtual void reset_accumulated_stats() = 0;
  virtual void reset_peak_stats() = 0;
};

inline HostAllocator* getHostAllocator(c10::DeviceType) { no_cuda_engine(); }
inline void setHostAllocator(c10::DeviceType, HostAllocator*) {}  // only the hooks are asked
#endif

// Kernels.

// Lets an operator with no gradient run, and warn in a backward, as on the CPU. Older torch leaves
// that to a plug-in device.
inline void install_autograd_fallback() {
  constexpr auto key = c10::DispatchKey::AutogradPrivateUse1;
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) return;
  auto* library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  library->fallback(torch::autograd::basicAutogradNotImplementedFallback());
}

// at::parallel_for as PyTorch compiled it. Its header would need us to link the same OpenMP.
inline void parallel_for(int64_t count, int64_t grain, void (*work)(int64_t, int64_t, void*),
                         void* context) {
#if NPU_TORCH_SINCE(10)
  TORCH_CHECK(torch_parallel_for(0, count, grain, work, context) == AOTI_TORCH_SUCCESS);
#else
  auto tasks = at::detail::empty_cpu({count}, at::kByte);  // a byte's position names its task
  const auto* start = static_cast<const char*>(tasks.const_data_ptr());
  at::TensorIteratorConfig().add_const_input(tasks).build().for_each(
      [&](char** data, const int64_t*, int64_t size) {
        work(data[0] - start, data[0] - start + size, context);
      },
      grain);
#endif
}

// Whether an error is of the type that ATen raises for a dtype that a kernel was not built for.
// In 2.7 that is the plain type, which most refusals share. But a retry in another dtype meets any
// other refusal again.
inline bool may_be_missing_dtype(const c10::Error& error) {
  return dynamic_cast<const c10::NotImplementedError*>(&error) ||
         (!NPU_TORCH_SINCE(8) && typeid(error) == typeid(c10::Error));
}

// Collectives.

// Without the option, a call returns a handle at once, and a caller that must block waits for it.
template <class Options>
bool is_async(const Options& options) {
  if constexpr (requires { options.asyncOp; }) return options.asyncOp;
  return true;
}

#if NPU_TORCH_SINCE(9)
using c10d::Backend;
using c10d::Work;

inline std::string group_name(const Backend::Options& options) { return options.group_name; }
#else
struct Work : c10d::Work {
  virtual void blockCurrentStream() = 0;
};

struct Backend : c10d::Backend {
  using c10d::Backend::Backend;

  virtual void setTimeout(std::chrono::milliseconds) = 0;
  virtual c10::intrusive_ptr<Options> getBackendOptions() = 0;
  virtual c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>&,
                                            const std::vector<int>&,
                                            const c10::intrusive_ptr<Options>&) = 0;
};

inline std::string group_name(const Backend::Options&) { return {}; }
#endif

}  // namespace npu::versions

#undef NPU_TORCH_SINCE
