// The memory of graphs. What a capture frees is used again by it, and by later captures in the same
// pool, but by nothing else. So tasks can keep addresses without keeping tensors.
#pragma once

#include "runtime/allocator.h"

namespace npu::graphs {

struct Segment;

class GraphPool {
 public:
  // `owner` names the capture.
  at::DataPtr allocate(size_t nbytes, c10::DeviceIndex device, uint64_t owner);

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Segment>> segments_;
};

// The capture that allocated the storage's memory, or 0.
uint64_t owner_of(const c10::Storage& storage);
// For a pool's memory, a storage that keeps the address valid but lets the pool hand it out again.
// Any other storage stands for itself.
c10::Storage pin(const c10::Storage& storage);
// A storage in the format of `model`, over `memory`, that is booked on no device.
c10::Storage storage_like(const c10::Storage& model, at::DataPtr memory);
// With the padding of a private format.
size_t physical_nbytes(const c10::Storage& storage);

}  // namespace npu::graphs
