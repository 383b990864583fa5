// The methods of a Layout, which need the launcher.
#include "runtime/layout.h"

#include <c10/util/strides.h>

#include "bridge/launcher.h"

namespace npu {
namespace {

// The elements from `first` to `last`, both included, in every dimension.
struct Box {
  at::DimVector first, last;
};

using Boxes = c10::SmallVector<Box, 1>;

at::DimVector coordinates(int64_t index, at::IntArrayRef sizes) {
  at::DimVector result(sizes.size());
  for (size_t d = sizes.size(); d-- > 1; index /= sizes[d]) result[d] = index % sizes[d];
  result[0] = index;
  return result;
}

// Covers exactly the run of elements from `first` to `last`, which agree before `dim`.
void cover_run(at::IntArrayRef sizes, at::DimVector first, at::DimVector last, size_t dim,
               Boxes& boxes) {
  while (dim + 1 < sizes.size() && first[dim] == last[dim]) ++dim;
  auto head_end = first, tail_start = last;
  Box middle{first, last};
  bool head = false, tail = false;
  for (size_t d = dim + 1; d < sizes.size(); ++d) {
    head_end[d] = middle.last[d] = sizes[d] - 1;
    tail_start[d] = middle.first[d] = 0;
    head |= first[d] != 0;
    tail |= last[d] != sizes[d] - 1;
  }
  if (head) cover_run(sizes, first, head_end, dim + 1, boxes);
  if (tail) cover_run(sizes, tail_start, last, dim + 1, boxes);
  middle.first[dim] += head;
  middle.last[dim] -= tail;
  if (middle.first[dim] <= middle.last[dim]) boxes.push_back(std::move(middle));
}

// Slices and permutations stay inside one box. Any other view gets the run between its ends.
Boxes touched(const Layout& layout, const at::Tensor& view) {
  const auto& sizes = layout.sizes;
  int64_t itemsize = view.itemsize(), start = view.storage_offset(), end = start;
  Box box{coordinates(start, sizes), {}};
  box.last = box.first;
  for (int64_t v = 0; v < view.dim(); ++v) {
    end += (view.size(v) - 1) * view.stride(v);
    auto step = coordinates(view.stride(v), sizes);
    for (size_t d = 0; d < sizes.size(); ++d) box.last[d] += (view.size(v) - 1) * step[d];
  }
  bool inside = std::equal(box.last.begin(), box.last.end(), sizes.begin(), std::less());
  if (inside && itemsize == layout.itemsize) return {box};
  Boxes boxes;
  cover_run(sizes, coordinates(start * itemsize / layout.itemsize, sizes),
            coordinates(((end + 1) * itemsize - 1) / layout.itemsize, sizes), 0, boxes);
  return boxes;
}

at::ScalarType raw_type(int64_t itemsize) {
  switch (itemsize) {
    case 1: return at::kChar;
    case 2: return at::kShort;
    case 4: return at::kInt;
    case 8: return at::kLong;
    default: return at::kComplexDouble;
  }
}

// A box is up to three strided copies: the end of one block, whole blocks, and the start of one.
void transfer_box(const Layout& layout, const Box& box, Direction direction, void* physical,
                  void* logical, c10::DeviceIndex device) {
  const int64_t dim = layout.blocked_dim, block = layout.block;
  auto dense = c10::contiguous_strides(layout.sizes);
  for (int64_t at = box.first[dim], left; (left = box.last[dim] + 1 - at) > 0;) {
    int64_t lanes = std::min(block - at % block, left), blocks = lanes == block ? left / block : 1;
    at::DimVector sizes, packed_strides = layout.strides, dense_strides = dense;
    int64_t packed_offset = at % block, dense_offset = 0;
    for (int64_t d = 0; d < std::ssize(layout.sizes); ++d) {
      sizes.push_back(d == dim ? blocks : box.last[d] + 1 - box.first[d]);
      packed_offset += (d == dim ? at / block : box.first[d]) * layout.strides[d];
      dense_offset += (d == dim ? at : box.first[d]) * dense[d];
    }
    sizes.push_back(lanes);
    packed_strides.push_back(1);
    dense_strides.push_back(dense[dim]);
    dense_strides[dim] *= block;
    auto tensor = [&](void* base, int64_t offset, at::IntArrayRef strides) {
      return engine.borrow(static_cast<char*>(base) + offset * layout.itemsize, sizes, strides,
                           raw_type(layout.itemsize), device);
    };
    auto packed = tensor(physical, packed_offset, packed_strides);
    auto unpacked = tensor(logical, dense_offset, dense_strides);
    transfer_lanes(direction, packed, unpacked, device);
    at += blocks * lanes;
  }
}

}  // namespace

bool Layout::is_whole(const at::Tensor& view) const {
  return view.sizes() == at::IntArrayRef(sizes) && view.is_contiguous() &&
         view.itemsize() == size_t(itemsize);
}

void Layout::transfer(Direction direction, void* physical, void* logical, c10::DeviceIndex device,
                      const at::Tensor* view) const {
  if (numel() == 0 || (view && view->numel() == 0)) return;
  EngineScope scope(device);
  auto boxes = view ? touched(*this, *view)
                    : Boxes{{coordinates(0, sizes), coordinates(numel() - 1, sizes)}};
  for (const auto& box : boxes) transfer_box(*this, box, direction, physical, logical, device);
}

}  // namespace npu
