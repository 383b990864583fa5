// Where a program may tell new memory to come from: a MemPool, or its own C functions.
#pragma once

#include "runtime/engine.h"

namespace npu {

namespace graphs {
class GraphPool;
}

// A program's functions, with the vendor's signatures. They give memory that the engine can use.
struct UserAllocator {
  void* (*take)(size_t nbytes, int device, void* stream);
  void (*give_back)(void* data, size_t nbytes, int device, void* stream);

  at::DataPtr allocate(size_t nbytes, c10::DeviceIndex device) const;
};

// Serves every device and thread from now on.
void replace_allocator(UserAllocator allocator);
// Serves this thread on one device, or stops if null. Returns the pool that did so before.
std::shared_ptr<graphs::GraphPool> use_pool(c10::DeviceIndex device, std::shared_ptr<graphs::GraphPool> pool);

// Set while memory is adopted that others know by its address, so that it is not moved to a source.
inline thread_local bool keeps_address = false;

// Booked memory, or nothing if no source is in use.
std::optional<at::DataPtr> allocate_from_source(size_t nbytes, c10::DeviceIndex device);

}  // namespace npu
