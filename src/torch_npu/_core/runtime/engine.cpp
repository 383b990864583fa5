#include "runtime/engine.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include "runtime/guard.h"

namespace npu {

Engine engine;

namespace {
thread_local c10::DeviceIndex innermost_scope = -1;
}

c10::Device Engine::device(c10::DeviceIndex npu) const {
  if (is_cpu()) return c10::kCPU;
  static const auto cards = [&] {
    at::globalContext().lazyInitDevice(type);
    return c10::impl::getDeviceGuardImpl(type)->deviceCount();
  }();
  return {type, static_cast<c10::DeviceIndex>(npu % cards)};
}

c10::Stream Engine::stream(c10::Stream npu) const {
  return c10::Stream(c10::Stream::UNSAFE, device(npu.device_index()), npu.id());
}

c10::DispatchKeySet Engine::keys(c10::DispatchKeySet npu) const {
  return npu.remove_backend(c10::BackendComponent::PrivateUse1Bit) |
         c10::DispatchKeySet(is_cpu() ? c10::BackendComponent::CPUBit : c10::BackendComponent::CUDABit);
}

c10::Allocator* Engine::allocator() const { return c10::GetAllocator(type); }

at::DataPtr Engine::allocate(size_t nbytes, c10::DeviceIndex npu) const {
  EngineScope scope(npu);
  return allocator()->allocate(nbytes);
}

at::Tensor Engine::borrow(void* data, at::IntArrayRef sizes, at::IntArrayRef strides,
                          at::ScalarType dtype, c10::DeviceIndex npu) const {
  auto nbytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, nbytes, at::DataPtr(data, device(npu))),
      keys(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

EngineScope::EngineScope(c10::DeviceIndex npu)
    : no_autocast_(c10::autocast_dispatch_keyset), innermost_(innermost_scope), outer_(innermost_) {
  if (!engine.is_cpu()) stream_.reset_stream(engine.stream(current_stream(npu)));
  innermost_ = npu;
}

EngineScope::~EngineScope() { innermost_ = outer_; }

c10::DeviceIndex scoped_device() { return innermost_scope; }

}  // namespace npu
