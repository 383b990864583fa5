#include "aliases.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

#include "rules.h"

namespace npu {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Flags that change what a tensor's bytes mean.
constexpr DispatchKeySet kValueKeys{DispatchKey::Conjugate, DispatchKey::Negative,
                                    DispatchKey::ZeroTensor};

DispatchKeySet keys_for(c10::DeviceType type, DispatchKey functionality) {
  auto keys = DispatchKeySet(functionality) | DispatchKeySet(c10::BackendComponent::PrivateUse1Bit);
  return type == kNPU ? keys : engine.keys(keys);
}

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

bool same_geometry(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset();
}

at::Tensor twin(const at::Tensor& model, c10::Storage storage) {
  auto keys = keys_for(storage.device_type(), DispatchKey::Dense) | (model.key_set() & kValueKeys);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_geometry(tensor, model);
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) {
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return tensor;
}

at::SparseTensorImpl& sparse(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

template <class Convert>
void copy_sparse(const at::Tensor& to, const at::Tensor& from, Convert convert) {
  auto &target = sparse(to), &source = sparse(from);
  target.raw_resize_(source.sparse_dim(), source.dense_dim(), source.sizes());
  target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
  target.set_coalesced(source.coalesced());
}

template <class Convert>
at::Tensor sparse_twin(const at::Tensor& model, c10::Device device, Convert convert) {
  c10::DeviceGuard guard(device);
  auto tensor = at::detail::make_tensor<at::SparseTensorImpl>(
      keys_for(device.type(), DispatchKey::Sparse), model.dtype());
  copy_sparse(tensor, model, convert);
  return tensor;
}

void check_layout(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided, "npu has no ", tensor.layout(),
                              " tensors: use the strided or the sparse COO layout.");
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_nested() && !tensor.is_quantized(),
                              "This operator takes or makes a nested or quantised tensor, "
                              "which it cannot do on npu.");
}

}  // namespace

at::DataPtr share(const c10::Storage& owner, c10::Device device) {
  return {const_cast<void*>(owner.data()), c10::Storage(owner).unsafeReleaseStorageImpl(),
          [](void* impl) { c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(impl)); },
          device};
}

void check_fits_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return;
  size_t needed = tensor.is_contiguous()
                      ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
                      : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                         tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "The npu tensor needs ", needed,
              " bytes, but its storage has been resized to ", tensor.storage().nbytes(), ".");
}

at::Tensor Aliases::open(const at::Tensor& real, Access access) {
  if (!real.defined()) return real;
  for (auto& known : tensors_) {
    if (!known.real.is_same(real)) continue;
    known.access = std::max(known.access, access);
    return known.alias;
  }
  at::Tensor alias = real;
  if (on_npu(real)) {
    alias = !real.is_sparse() ? open_dense(real, access)
                              : sparse_twin(real, engine.device(device_), [&](const auto& part) {
                                  return open(part, access);
                                });
  }
  tensors_.push_back({real, alias, access});
  return alias;
}

const Aliases::StoragePair& Aliases::open_storage(const c10::Storage& real) {
  for (const auto& known : storages_) {
    if (known.real.is_alias_of(real)) return known;
  }
  auto layout = layout_of(real);
  auto device = real.device().index();
  auto data = layout ? engine.allocate(real.nbytes(), device) : share(real, engine.device(device));
  const void* address = data.get();
  c10::Storage alias({}, real.nbytes(), std::move(data), engine.allocator(), real.resizable());
  return storages_.emplace_back(StoragePair{real, std::move(alias), std::move(layout), address});
}

at::Tensor Aliases::open_dense(const at::Tensor& real, Access access) {
  check_layout(real);
  check_fits_storage(real);
  if (access == kWrite) real.storage().mutable_data();  // ends any copy-on-write sharing
  const auto& pair = open_storage(real.storage());
  if (pair.layout) {
    pair.layout->transfer(kUnpack, const_cast<void*>(pair.real.data()), pair.alias.mutable_data(),
                          real.device().index(), &real);
  }
  return twin(real, pair.alias);
}

void Aliases::close() {
  for (const auto& [real, alias, access] : tensors_) {
    if (access != kWrite || !on_npu(real)) continue;
    if (real.is_sparse()) {
      copy_sparse(real, alias, [&](const auto& part) { return adopt(part); });
    } else {
      close_dense(real, alias);
    }
  }
}

void Aliases::close_dense(const at::Tensor& real, const at::Tensor& alias) {
  const auto pair = open_storage(real.storage());
  auto device = real.device().index();
  bool replaced = !alias.storage().is_alias_of(pair.alias);
  bool reshaped = !same_geometry(real, alias), grown = pair.alias.data() != pair.data;
  if (replaced) {
    real.unsafeGetTensorImpl()->set_storage_keep_dtype(adopt_storage(alias.storage(), alias.sizes()));
  } else if (pair.layout && !reshaped && !grown) {
    pair.layout->transfer(kPack, pair.real.mutable_data(), pair.alias.mutable_data(), device, &real);
  } else if (pair.layout) {  // a resized tensor leaves its private format
    make_dense(pair.real);
    if (grown) resize_storage(pair.real, pair.alias.nbytes());
    twin(alias, c10::Storage({}, pair.real.nbytes(), share(pair.real, alias.device()))).copy_(alias);
  } else if (grown && pair.real.data() != pair.alias.data()) {
    auto& memory = pair.alias.unsafeGetStorageImpl()->mutable_data_ptr();
    pair.real.set_data_ptr_noswap(adopt_memory(std::move(memory), pair.alias.nbytes(), device));
    pair.real.set_nbytes(pair.alias.nbytes());
    pair.alias.set_data_ptr_noswap(share(pair.real, alias.device()));
    block_of(pair.real.data_ptr())->label(alias.sizes());
  }
  if (reshaped) copy_geometry(real, alias);
  if ((real.key_set() & kValueKeys) != (alias.key_set() & kValueKeys)) {
    real._set_conj(alias.is_conj());
    real._set_neg(alias.is_neg());
  }
}

at::Tensor Aliases::adopt(at::Tensor result) {
  if (!result.defined()) return result;
  for (const auto& known : tensors_) {
    if (known.alias.is_same(result)) return known.real;
  }
  if (result.device().type() != engine.type) return result;
  if (!result.is_sparse()) return adopt_dense(std::move(result));
  return sparse_twin(result, {kNPU, device_}, [&](const auto& part) { return adopt(part); });
}

at::Tensor Aliases::adopt_dense(at::Tensor result) {
  check_layout(result);
  rules.check_dtype(result.scalar_type());
  auto* impl = result.unsafeGetTensorImpl();
  const auto& storage = result.storage();
  if (result.use_count() > 1 || storage.use_count() > 1 || impl->autograd_meta() ||
      !storage.resizable()) {
    return twin(result, adopt_storage(storage, result.sizes()));
  }
  // Nothing else knows this tensor, so it can change its device where it stands.
  auto* bytes = storage.unsafeGetStorageImpl();
  auto data = adopt_memory(std::move(bytes->mutable_data_ptr()), bytes->nbytes(), device_);
  block_of(data)->label(result.sizes());
  bytes->set_data_ptr_noswap(std::move(data));
  bytes->set_allocator(allocator());
  impl->_change_backend_component_keys({kNPU, device_});
  impl->set_storage_keep_dtype(storage);
  return result;
}

c10::Storage Aliases::adopt_storage(const c10::Storage& storage, at::IntArrayRef sizes) {
  for (const auto& known : storages_) {
    if (known.alias.is_alias_of(storage)) return known.real;
  }
  auto data = adopt_memory(share(storage, storage.device()), storage.nbytes(), device_);
  block_of(data)->label(sizes);
  c10::Storage real({}, storage.nbytes(), std::move(data), allocator(), /*resizable=*/true);
  storages_.push_back({real, storage, nullptr, storage.data()});
  return real;
}

}  // namespace npu
