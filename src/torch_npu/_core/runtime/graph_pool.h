// The memory of graphs. What a capture frees is used again by it, and by later captures in the same
// pool, but by nothing else. So tasks can keep addresses without keeping tensors. A MemPool is the
// same kind of pool, which a program may also allocate from.
#pragma once

#include "runtime/allocator.h"
#include "runtime/sources.h"

namespace npu::graphs {

struct Segment;

using PoolId = std::pair<uint64_t, uint64_t>;

struct PoolOptions {
  PoolId id;
  std::optional<UserAllocator> allocator;  // of its segments
  bool is_mem_pool;                        // its segments are released with it, and not cached
  bool lends;                              // its gaps serve others when the device is full
  bool splits;                             // a segment may hold several blocks
};

class GraphPool {
 public:
  explicit GraphPool(PoolOptions options) : options_(options) {}

  // `owner` names the capture, or is 0 for a block like any other.
  at::DataPtr allocate(size_t nbytes, c10::DeviceIndex device, uint64_t owner);

 private:
  const PoolOptions options_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Segment>> segments_;
};

// Of every pool: device, address, size, whether it is for small blocks, and the pool.
std::vector<std::tuple<int, uintptr_t, size_t, bool, PoolId>> pool_segments();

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
