#include "runtime/census.h"

#include <pthread.h>

#include <chrono>
#include <deque>

#include "runtime/guard.h"

namespace npu::census {
namespace {

struct Roll {
  Roll();

  std::mutex mutex;
  Block* newest = nullptr;
  std::array<std::deque<Entry>, kMaxDevices> entries;
  size_t length = 0;
  std::atomic<Stacks> stacks = kNoStacks;

  int stack_if(Stacks level) const { return stacks.load(std::memory_order_relaxed) >= level ? host.stack() : -1; }

  void add(Action action, c10::DeviceIndex device, const void* data, size_t nbytes, uint64_t stream, int stack) {
    if (!length) return;
    auto now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    auto& kept = entries[device];
    kept.push_back({action, device, reinterpret_cast<uintptr_t>(data), nbytes, stream, now, stack});
    if (kept.size() > length) kept.pop_front();
  }
};

Roll& roll = *new Roll;  // never destroyed: tensors outlive static destructors

Roll::Roll() {
  auto unlock = [] { roll.mutex.unlock(); };
  pthread_atfork([] { roll.mutex.lock(); }, unlock, unlock);
}

}  // namespace

void enter(Block& block) {
  auto& [newer, older, stream, stack] = block.listing;
  stream = stream_handle(current_stream(block.device));
  stack = roll.stack_if(kOfLiveBlocks);
  std::lock_guard lock(roll.mutex);
  if ((older = std::exchange(roll.newest, &block))) older->listing.newer = &block;
  roll.add(Action::kAlloc, block.device, block.memory.get(), block.nbytes, stream,
           roll.stacks >= kOfAllocations ? stack : -1);
}

void leave(Block& block) {
  const auto& [newer, older, stream, stack] = block.listing;
  int freed_at = roll.stack_if(kOfFrees);
  std::lock_guard lock(roll.mutex);
  (newer ? newer->listing.older : roll.newest) = older;
  if (older) older->listing.newer = newer;
  roll.add(Action::kFree, block.device, block.memory.get(), block.nbytes, stream,
           freed_at < 0 && roll.stacks >= kOfAllocations ? stack : freed_at);
}

void note_out_of_memory(c10::DeviceIndex device, size_t nbytes, size_t free) {
  int stack = roll.stack_if(kOfAllocations);
  {
    std::lock_guard lock(roll.mutex);
    roll.add(Action::kOutOfMemory, device, reinterpret_cast<void*>(free), nbytes,
             stream_handle(current_stream(device)), stack);
  }
  if (host.out_of_memory) host.out_of_memory(device, nbytes, free);
}

void each_block(c10::function_ref<void(Block&)> visit) {
  std::lock_guard lock(roll.mutex);
  for (auto* block = roll.newest; block; block = block->listing.older) visit(*block);
}

void record(size_t length, Stacks stacks) {
  std::lock_guard lock(roll.mutex);
  roll.length = length;
  roll.stacks = stacks;
  for (auto& kept : roll.entries) kept.erase(kept.begin(), kept.end() - std::min(length, kept.size()));
}

std::vector<Entry> history() {
  std::vector<Entry> all;
  std::lock_guard lock(roll.mutex);
  for (const auto& kept : roll.entries) all.insert(all.end(), kept.begin(), kept.end());
  return all;
}

}  // namespace npu::census
