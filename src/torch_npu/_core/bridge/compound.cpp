#include "bridge/compound.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <c10/core/DeviceGuard.h>

namespace npu {
namespace {

template <class Impl>
Impl& impl_of(const at::Tensor& tensor) {
  return *static_cast<Impl*>(tensor.unsafeGetTensorImpl());
}

bool is_compressed(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::SparseCsr);
}

}  // namespace

c10::DispatchKeySet keys_for(c10::DeviceType type, c10::DispatchKey functionality) {
  auto keys = c10::DispatchKeySet(functionality) |
              c10::DispatchKeySet(c10::BackendComponent::PrivateUse1Bit);
  if (type == kNPU) return keys;
  if (type == engine.type) return engine.keys(keys);
  return c10::DispatchKeySet(functionality) | c10::DispatchKeySet(c10::BackendComponent::CPUBit);
}

at::Tensor compound_twin(const at::Tensor& model, c10::Device device, ConvertPart convert) {
  if (model.is_nested()) {
    auto& source = impl_of<at::native::NestedTensorImpl>(model);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        convert(source.get_unsafe_storage_as_tensor()), source.get_nested_sizes(),
        source.get_nested_strides(), source.get_storage_offsets());
  }
  c10::DeviceGuard guard(device);
  at::Tensor tensor;
  if (model.is_sparse()) {
    tensor = at::detail::make_tensor<at::SparseTensorImpl>(
        keys_for(device.type(), c10::DispatchKey::Sparse), model.dtype());
  } else {
    tensor = at::detail::make_tensor<at::SparseCsrTensorImpl>(
        keys_for(device.type(), c10::DispatchKey::SparseCsr), device, model.layout(), model.dtype());
  }
  copy_parts(tensor, model, convert);
  return tensor;
}

void copy_parts(const at::Tensor& to, const at::Tensor& from, ConvertPart convert) {
  if (from.is_sparse()) {
    auto &target = impl_of<at::SparseTensorImpl>(to), &source = impl_of<at::SparseTensorImpl>(from);
    target.raw_resize_(source.sparse_dim(), source.dense_dim(), source.sizes());
    target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
    target.set_coalesced(source.coalesced());
  } else if (is_compressed(from)) {
    auto& source = impl_of<at::SparseCsrTensorImpl>(from);
    impl_of<at::SparseCsrTensorImpl>(to).set_member_tensors(
        convert(source.compressed_indices()), convert(source.plain_indices()),
        convert(source.values()), source.sizes());
  }  // a nested tensor never changes its shape or its buffer
}

void copy_quantizer(const at::Tensor& to, const at::Tensor& from, ConvertPart convert) {
  if (!from.is_quantized()) return;
  auto quantizer = from.quantizer();
  if (auto* channels = dynamic_cast<at::PerChannelAffineQuantizer*>(quantizer.get())) {
    quantizer = at::make_per_channel_affine_quantizer(
        convert(channels->scales()), convert(channels->zero_points()), channels->axis(),
        channels->scalar_type());
  }
  at::set_quantizer_(to, quantizer);
}

}  // namespace npu
