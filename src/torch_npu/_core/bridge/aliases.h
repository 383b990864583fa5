// One trip to the engine: npu tensors go out as zero-copy engine tensors, and results come back.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "runtime/allocator.h"

namespace npu {

// Whether it is an npu tensor whose values are just its bytes, by its strides.
bool is_plain(const at::Tensor& tensor);
// A dense tensor like `model`, on another storage.
at::Tensor twin(const at::Tensor& model, c10::Storage storage);
// A storage can shrink under its tensors, as FSDP makes it do.
void check_fits_storage(const at::Tensor& tensor);

// Items in order, each found by its key. A foreach call has thousands; most calls have three.
template <class Item>
class Table {
 public:
  auto begin() { return items_.begin(); }
  auto end() { return items_.end(); }

  void clear() {
    items_.clear();
    positions_.reset();
  }

  Item* find(const void* key) {
    if (!positions_) {
      auto found = std::find_if(begin(), end(), [&](auto& item) { return item.key() == key; });
      return found == end() ? nullptr : found;
    }
    auto found = positions_->find(key);
    return found == positions_->end() ? nullptr : &items_[found->second];
  }

  Item& add(Item item) {
    items_.push_back(std::move(item));
    if (items_.size() > 32 && !positions_) positions_.emplace();
    if (positions_) {
      for (size_t i = positions_->size(); i < items_.size(); ++i) (*positions_)[items_[i].key()] = i;
    }
    return items_.back();
  }

 private:
  c10::SmallVector<Item, 4> items_;
  std::optional<ska::flat_hash_map<const void*, size_t>> positions_;
};

class Aliases {
 public:
  enum Access { kReadLater, kRead, kWrite };  // the first leaves a private format to `unpack`

  using Spares = c10::SmallVector<at::Tensor, 8>;

  explicit Aliases(c10::DeviceIndex device);
  ~Aliases();

  // The engine's view of a tensor. One that is not on npu stands for itself.
  at::Tensor open(at::Tensor real, Access access);
  // Carries writes, growth and changes of shape back to the npu tensors.
  void close();
  // The npu tensor for a result.
  at::Tensor adopt(at::Tensor result);

  // For a view of what this thread has opened with kReadLater: its blocks, or null.
  static std::pair<const void*, std::shared_ptr<const Layout>> blocks_of(const at::Tensor& view);
  // Gives such a view its values. Any other is left alone.
  static void unpack(const at::Tensor& view);

 private:
  // Tensors that share a storage share its alias, so that kernels see every overlap.
  struct StoragePair {
    c10::Storage real, alias;
    std::shared_ptr<const Layout> layout;  // if set, the alias is scratch space in logical order
    const void* data;                      // where the alias pointed at first
    const void* key() const { return real.unsafeGetStorageImpl(); }
  };
  struct TensorPair {
    at::Tensor real, alias;
    Access access;
    c10::DispatchKeySet spare_keys = {};  // if set, the alias began as a spare with these keys
    const void* key() const { return real.unsafeGetTensorImpl(); }
  };

  const StoragePair& open_storage(const c10::Storage& real);
  bool suits_spare(const at::Tensor& real);
  at::Tensor open_spare(at::Tensor real, Access access);
  at::Tensor open_dense(const at::Tensor& real, Access access);
  void close_dense(const at::Tensor& real, const at::Tensor& alias);
  at::Tensor adopt_dense(at::Tensor result);
  c10::Storage adopt_storage(const c10::Storage& storage, at::IntArrayRef sizes);

  c10::DeviceIndex device_;
  Spares& spares_;  // this thread's
  Table<StoragePair> storages_;
  Table<TensorPair> tensors_;
  size_t unread_ = 0;  // how many of the thread's unread storages are ours
};

}  // namespace npu
