#include "bridge/aliases.h"

#include <ATen/EmptyTensor.h>
#include <ATen/quantized/QTensorImpl.h>

#include "bridge/compound.h"
#include "runtime/chip.h"
#include "runtime/guard.h"

namespace npu {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Flags that change what a tensor's bytes mean.
constexpr DispatchKeySet kValueKeys{DispatchKey::Conjugate, DispatchKey::Negative,
                                    DispatchKey::ZeroTensor};

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

bool same_geometry(const at::Tensor& a, const at::Tensor& b) {
  return std::ranges::equal(a.sizes(), b.sizes(), std::equal_to()) &&  // a loop beats memcmp here
         std::ranges::equal(a.strides(), b.strides(), std::equal_to()) &&
         a.storage_offset() == b.storage_offset();
}

// A new alias takes three allocations, so each thread keeps a few spares with empty storages.
thread_local Aliases::Spares thread_spares;

struct Unread {
  const c10::StorageImpl* alias;
  const void* blocks;
  std::shared_ptr<const Layout> layout;
};
thread_local std::vector<Unread> unread;

// One that was made in inference mode would be good in that mode alone.
at::Tensor new_spare() {
  c10::InferenceMode outside(false);
  return at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, 0, at::DataPtr(nullptr, c10::kCPU), engine.allocator(), /*resizable=*/true),
      DispatchKeySet(DispatchKey::CPU), caffe2::TypeMeta::Make<float>());
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  constexpr auto kUnusual = kValueKeys | DispatchKeySet(DispatchKey::Quantized);
  return on_npu(tensor) && !tensor.key_set().has_any(kUnusual) && !is_compound(tensor) &&
         !layout_of(tensor.storage());
}

at::Tensor twin(const at::Tensor& model, c10::Storage storage) {
  auto type = storage.device_type();
  at::Tensor tensor;
  if (model.is_quantized()) {
    tensor = at::detail::make_tensor<at::QTensorImpl>(
        std::move(storage), keys_for(type, DispatchKey::Quantized), model.dtype(), model.quantizer());
  } else {
    auto keys = keys_for(type, DispatchKey::Dense) | (model.key_set() & kValueKeys);
    tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  }
  copy_geometry(tensor, model);
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) {
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return tensor;
}

void check_fits_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return;
  if (tensor.is_quantized()) return;  // its elements may be smaller than a byte
  size_t needed = tensor.is_contiguous()
                      ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
                      : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                         tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "The npu tensor needs ", needed,
              " bytes, but its storage has been resized to ", tensor.storage().nbytes(), ".");
}

Aliases::Aliases(c10::DeviceIndex device) : device_(device), spares_(thread_spares) {}

std::pair<const void*, std::shared_ptr<const Layout>> Aliases::blocks_of(const at::Tensor& view) {
  if (!view.has_storage()) return {};
  auto found = std::ranges::find(unread, view.storage().unsafeGetStorageImpl(), &Unread::alias);
  if (found == unread.end()) return {};
  return {found->blocks, found->layout};
}

void Aliases::unpack(const at::Tensor& view) {
  if (auto [blocks, layout] = blocks_of(view); layout) {
    layout->transfer(kUnpack, const_cast<void*>(blocks), view.storage().mutable_data(), resolve_device(-1), &view);
  }
}

Aliases::~Aliases() {
  if (unread_) unread.resize(unread.size() - unread_);
  storages_.clear();
  for (auto& [real, alias, access, spare_keys] : tensors_) {
    if (spare_keys.empty() || alias.key_set() != spare_keys) continue;
    auto* impl = alias.unsafeGetTensorImpl();
    const auto& storage = impl->unsafe_storage();
    bool forgotten = alias.use_count() == 1 && alias.weak_use_count() == 1 && storage.use_count() == 1;
    bool as_made = !impl->autograd_meta() && storage.resizable() && storage.allocator() == engine.allocator();
    if (forgotten && as_made && spares_.size() < spares_.capacity()) {
      storage.set_data_ptr_noswap(at::DataPtr(nullptr, c10::kCPU));
      spares_.push_back(std::move(alias));
    }
  }
}

bool Aliases::suits_spare(const at::Tensor& real) {
  if (!engine.is_cpu() || !is_plain(real)) return false;
  const auto& storage = real.storage();
  return storage.resizable() && !real.unsafeGetTensorImpl()->is_wrapped_number() &&
         !storages_.find(storage.unsafeGetStorageImpl());
}

at::Tensor Aliases::open_spare(at::Tensor real, Access access) {
  check_fits_storage(real);
  const auto& storage = real.storage();
  if (access == kWrite) storage.mutable_data();  // ends any copy-on-write sharing
  auto alias = spares_.empty() ? new_spare() : spares_.pop_back_val();
  auto* impl = alias.unsafeGetTensorImpl();
  const auto& bytes = impl->unsafe_storage();
  bytes.set_data_ptr_noswap(share(storage, c10::kCPU));
  bytes.set_nbytes(storage.nbytes());
  if (impl->dtype() != real.dtype()) impl->set_storage_and_dtype(bytes, real.dtype());
  if (!same_geometry(alias, real)) copy_geometry(alias, real);
  storages_.add({storage, bytes, nullptr, bytes.data()});
  tensors_.add({std::move(real), alias, access, impl->key_set()});
  return alias;
}

at::Tensor Aliases::open(at::Tensor real, Access access) {
  if (!real.defined()) return real;
  if (auto* known = tensors_.find(real.unsafeGetTensorImpl())) {
    known->access = std::max(known->access, access);
    return known->alias;
  }
  if (suits_spare(real)) return open_spare(std::move(real), access);
  at::Tensor alias = real;
  if (on_npu(real) && is_compound(real)) {
    alias = compound_twin(real, engine.device(real.device().index()),
                          [&](const auto& part) { return open(part, access); });
  } else if (on_npu(real)) {
    alias = open_dense(real, access);
    copy_quantizer(alias, real, [&](const auto& part) { return open(part, kRead); });
  }
  tensors_.add({std::move(real), alias, access});
  return alias;
}

const Aliases::StoragePair& Aliases::open_storage(const c10::Storage& real) {
  if (auto* known = storages_.find(real.unsafeGetStorageImpl())) return *known;
  auto layout = layout_of(real);
  auto device = real.device().index();
  auto data = layout ? engine.allocate(real.nbytes(), device) : share(real, engine.device(device));
  const void* address = data.get();
  c10::Storage alias({}, real.nbytes(), std::move(data), engine.allocator(), real.resizable());
  return storages_.add({real, std::move(alias), std::move(layout), address});
}

at::Tensor Aliases::open_dense(const at::Tensor& real, Access access) {
  check_fits_storage(real);
  if (access == kWrite) real.storage().mutable_data();  // ends any copy-on-write sharing
  const auto& pair = open_storage(real.storage());
  if (pair.layout && access == kReadLater) {
    unread.push_back({pair.alias.unsafeGetStorageImpl(), pair.real.data(), pair.layout});
    ++unread_;
  } else if (pair.layout) {
    pair.layout->transfer(kUnpack, const_cast<void*>(pair.real.data()), pair.alias.mutable_data(),
                          real.device().index(), &real);
  }
  return twin(real, pair.alias);
}

void Aliases::close() {
  for (const auto& [real, alias, access, spare_keys] : tensors_) {
    if (access != kWrite || !on_npu(real)) continue;
    auto adopt_part = [&](const auto& part) { return adopt(part); };
    if (is_compound(real)) {
      copy_parts(real, alias, adopt_part);
    } else {
      close_dense(real, alias);
      copy_quantizer(real, alias, adopt_part);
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
    pair.real.set_data_ptr_noswap(adopt_result(std::move(memory), pair.alias.nbytes(), device));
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
  auto adopt_part = [&](const auto& part) { return adopt(part); };
  if (is_compound(result)) return compound_twin(result, {kNPU, device_}, adopt_part);
  if (!result.is_quantized()) return adopt_dense(std::move(result));
  auto real = twin(result, adopt_storage(result.storage(), result.sizes()));
  copy_quantizer(real, result, adopt_part);
  return real;
}

at::Tensor Aliases::adopt_dense(at::Tensor result) {
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided, "npu has no ", result.layout(),
                              " tensors.");
  chip.check_dtype(result.scalar_type());
  auto* impl = result.unsafeGetTensorImpl();
  const auto& storage = result.storage();
  if (result.use_count() > 1 || storage.use_count() > 1 || impl->autograd_meta() ||
      !storage.resizable()) {
    return twin(result, adopt_storage(storage, result.sizes()));
  }
  // Nothing else knows this tensor, so it can change its device where it stands.
  auto* bytes = storage.unsafeGetStorageImpl();
  auto data = adopt_result(std::move(bytes->mutable_data_ptr()), bytes->nbytes(), device_);
  block_of(data)->label(result.sizes());
  block_of(data)->dtype = result.scalar_type();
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
  auto data = adopt_result(share(storage, storage.device()), storage.nbytes(), device_);
  block_of(data)->label(sizes);
  c10::Storage real({}, storage.nbytes(), std::move(data), allocator(), /*resizable=*/true);
  storages_.add({real, storage, nullptr, storage.data()});
  return real;
}

}  // namespace npu
