// Moves elements between a private format's blocked order and logical order.
#pragma once

#include "runtime/engine.h"

namespace npu {

enum Direction { kPack, kUnpack };

// Every private format has this form, which Python fills in. Index i of a dimension lies at
// i * stride, except in the blocked dimension, where it lies at i / block * stride + i % block.
struct Layout {
  int format;
  at::DimVector sizes, strides;
  int64_t blocked_dim, block, physical_numel, itemsize;
  bool survives_clone;
  // Each (offset, rows, pitch, length) is a region, in elements. Together they cover all padding.
  using Region = std::array<int64_t, 4>;
  std::optional<Region> padded_rows, last_blocks;

  int64_t numel() const { return c10::multiply_integers(sizes); }
  bool operator==(const Layout&) const = default;
  // Whether `view` is the whole storage, in its own shape and order.
  bool is_whole(const at::Tensor& view) const;
  // Moves what `view` touches, or everything. Both buffers stand for the whole storage.
  void transfer(Direction direction, void* physical, void* logical, c10::DeviceIndex device,
                const at::Tensor* view = nullptr) const;
};

}  // namespace npu
