// One trip to the engine: npu tensors go out as zero-copy engine tensors, and results come back.
#pragma once

#include "allocator.h"

namespace npu {

// The same bytes on another device, keeping their owner alive.
at::DataPtr share(const c10::Storage& owner, c10::Device device);
// A storage can shrink under its tensors, as FSDP makes it do.
void check_fits_storage(const at::Tensor& tensor);

class Aliases {
 public:
  enum Access { kRead, kWrite };

  explicit Aliases(c10::DeviceIndex device) : device_(device) {}

  // The engine's view of a tensor. One that is not on npu stands for itself.
  at::Tensor open(const at::Tensor& real, Access access);
  // Carries writes, growth and changes of shape back to the npu tensors.
  void close();
  // The npu tensor for a result.
  at::Tensor adopt(at::Tensor result);

 private:
  // Tensors that share a storage share its alias, so that kernels see every overlap.
  struct StoragePair {
    c10::Storage real, alias;
    std::shared_ptr<const Layout> layout;  // if set, the alias is scratch space in logical order
    const void* data;                      // where the alias pointed at first
  };
  struct TensorPair {
    at::Tensor real, alias;
    Access access;
  };

  const StoragePair& open_storage(const c10::Storage& real);
  at::Tensor open_dense(const at::Tensor& real, Access access);
  void close_dense(const at::Tensor& real, const at::Tensor& alias);
  at::Tensor adopt_dense(at::Tensor result);
  c10::Storage adopt_storage(const c10::Storage& storage, at::IntArrayRef sizes);

  c10::DeviceIndex device_;
  c10::SmallVector<StoragePair, 4> storages_;
  c10::SmallVector<TensorPair, 4> tensors_;
};

}  // namespace npu
