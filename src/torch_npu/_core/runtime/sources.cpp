#include "runtime/sources.h"

#include "runtime/graph_pool.h"
#include "runtime/guard.h"
#include "runtime/launch_mode.h"
#include "runtime/ledger.h"

namespace npu {
namespace {

std::atomic<int> sources_in_use = 0;  // in the whole process. Ordinary calls look no further.
std::atomic<const UserAllocator*> replacement = nullptr;
thread_local std::array<std::shared_ptr<graphs::GraphPool>, kMaxDevices> pools_in_use;

struct UserBlock {
  UserAllocator allocator;
  void *data, *stream;
  size_t nbytes;
  int device;

  static void release(void* context) {
    std::unique_ptr<UserBlock> self(static_cast<UserBlock*>(context));
    self->allocator.give_back(self->data, self->nbytes, self->device, self->stream);
  }
};

}  // namespace

at::DataPtr UserAllocator::allocate(size_t nbytes, c10::DeviceIndex device) const {
  auto* stream = reinterpret_cast<void*>(stream_handle(current_stream(device)));
  void* data = take(nbytes, device, stream);
  if (!data) throw_out_of_memory(device, nbytes, /*host=*/false);
  return {data, new UserBlock{*this, data, stream, nbytes, device}, &UserBlock::release, engine.device(device)};
}

void replace_allocator(UserAllocator allocator) {
  if (!replacement.exchange(new UserAllocator(allocator))) ++sources_in_use;
}

std::shared_ptr<graphs::GraphPool> use_pool(c10::DeviceIndex device, std::shared_ptr<graphs::GraphPool> pool) {
  sources_in_use += bool(pool) - bool(pools_in_use[device]);
  return std::exchange(pools_in_use[device], std::move(pool));
}

std::optional<at::DataPtr> allocate_from_source(size_t nbytes, c10::DeviceIndex device) {
  if (!sources_in_use.load(std::memory_order_relaxed) || !nbytes) return {};
  if (keeps_address || graphs::launch_mode.unbooked) return {};
  if (auto pool = pools_in_use[device]) return pool->allocate(nbytes, device, /*owner=*/0);
  if (const auto* user = replacement.load()) return adopt_memory(user->allocate(nbytes, device), nbytes, device);
  return {};
}

}  // namespace npu
