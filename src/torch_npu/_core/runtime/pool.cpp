#include "runtime/pool.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <deque>
#include <list>
#include <map>

#include "runtime/dry.h"
#include "runtime/host.h"
#include "runtime/ledger.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, nbytes) void()
#define ASAN_UNPOISON_MEMORY_REGION(start, nbytes) void()
#endif

namespace npu {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSmallestCache = 256 << 20;
constexpr size_t kSmallestHollow = 32 << 20;
// Smaller blocks are slots in a slab.
constexpr size_t kLargestSlot = 60 << 10, kSlab = 256 << 10, kSlotAlignment = 64;

#ifdef __SANITIZE_ADDRESS__  // reused memory would hide stray accesses
constexpr bool kReuses = false;
constexpr size_t kRedZone = 64;
#else
constexpr bool kReuses = true;
constexpr size_t kRedZone = 0;
#endif

// Eight sizes per doubling, so that similar shapes share blocks.
size_t size_class(size_t nbytes, size_t smallest_step) {
  size_t step = std::max(smallest_step, std::bit_floor(nbytes) / 8);
  return (nbytes + step - 1) & -step;
}

char* map_block(size_t nbytes, bool hollow = false) {
  size_t slack = nbytes >= kHugePage ? kHugePage : 0;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | (hollow ? MAP_NORESERVE : 0);
  void* mapped = mmap(nullptr, nbytes + slack, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (!slack) return static_cast<char*>(mapped);
  size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + head;
  if (head) munmap(mapped, head);
  munmap(start + nbytes, slack - head);
  madvise(start, nbytes, hollow ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);  // or one byte would cost 2 MiB
  return start;
}

struct Pages {
  char* start = nullptr;
  size_t nbytes = 0;
  size_t written = 0;  // so many bytes at the start are known to be backed

  void unmap() const {
    ASAN_UNPOISON_MEMORY_REGION(start, nbytes);
    munmap(start, nbytes);
  }
};

// Pages in use: one large block, or a slab.
struct Region : Pages {
  // Set once it is shared. No byte of it is used twice then, as we cannot know when others are done.
  std::unique_ptr<SharedPages> segment = {};
  size_t hollow_bytes = 0;  // what was asked for, while it is hollow. It is not among the live bytes then.
  int exposures = 0;
  size_t slot_size = 0, slots_in_use = 0;
  std::vector<uint32_t> free_slots = {};  // offsets
};

class Pool {
 public:
  std::mutex mutex;  // callers hold it
  HostMemory host;

  // Null if the host cannot give it.
  void* take(size_t wanted) {
    if (wanted > host.total()) return nullptr;
    char* data = nullptr;
    if (wanted + kRedZone <= kLargestSlot) {
      data = take_slot(size_class(wanted + kRedZone, kSlotAlignment));
    } else if (auto* region = take_region(wanted + kRedZone)) {
      data = region->start;
    }
    if (data) ASAN_UNPOISON_MEMORY_REGION(data, wanted);
    return data;
  }

  void* take_hollow(size_t wanted) {
    size_t nbytes = size_class(wanted + kRedZone, kPage);
    if (dry::is_on ? wanted < dry::kSmallestUntouched : wanted < kSmallestHollow || !idle_by_size_[nbytes].empty()) {
      return nullptr;
    }
    char* start = map_block(nbytes, /*hollow=*/true);
    if (!start) return nullptr;
    // A large block's spare end can be a gigabyte, whose shadow would be resident.
    ASAN_POISON_MEMORY_REGION(start + wanted, std::min<size_t>(nbytes - wanted, 1 << 20));
    live_.emplace(start, Region{{start, nbytes}}).first->second.hollow_bytes = wanted;
    ++hollow_blocks;
    return start;
  }

  void make_ordinary(Region& region) {
    if (!std::exchange(region.hollow_bytes, 0)) return;
    --hollow_blocks;
    madvise(region.start, region.nbytes, MADV_HUGEPAGE);
    live_bytes_ += region.nbytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  }

  bool has_room(size_t nbytes) {
    if (host.has_room(nbytes)) return true;
    release();
    return host.has_room(nbytes);
  }

  bool give_back(void* data) {
    auto* region = find(data);
    if (!region) return false;
    region->slot_size ? give_back_slot(*region, static_cast<char*>(data)) : retire(*region);
    return true;
  }

  Region* find(const void* data) {
    auto found = live_.lower_bound(static_cast<const char*>(data));
    bool inside = found != live_.end() && data < found->first + found->second.nbytes;
    return inside ? &found->second : nullptr;
  }

  void release() {
    for (auto& slabs : open_slabs_) {
      if (slabs.size() == 1 && !slabs[0]->slots_in_use) retire(*std::exchange(slabs, {})[0]);
    }
    trim(0);
    peak_bytes_ = live_bytes_;
    SharedPages::collect();
  }

  // The child's own blocks must not lie in pages that its parent still sees.
  void start_forked_child() {
    host.forget_promises();
    for (auto& slabs : open_slabs_) {
      std::erase_if(slabs, [](Region* slab) {
        if (slab->segment) slab->free_slots.clear();
        return slab->free_slots.empty();
      });
    }
  }

 private:
  using Idle = std::list<Pages>;  // oldest first

  Region* take_region(size_t wanted) {
    auto pages = promised_pages(wanted);
    if (!pages.start) {
      release();
      if (!(pages = promised_pages(wanted)).start) return nullptr;
    }
    ASAN_POISON_MEMORY_REGION(pages.start, pages.nbytes);
    live_bytes_ += pages.nbytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    return &live_.emplace(pages.start, Region{pages}).first->second;
  }

  Pages promised_pages(size_t wanted) {
    size_t nbytes = size_class(wanted, kPage), unwritten = wanted;
    auto pages = reuse(nbytes);
    if (pages.start) {
      unwritten = wanted <= pages.written ? 0 : unwritten_bytes(pages.start, wanted);
    } else if (!(pages = {map_block(nbytes), nbytes}).start) {
      return {};
    }
    if (!unwritten) {
      pages.written = std::max(pages.written, wanted);
    } else if (!host.promise(pages.start, wanted, unwritten)) {
      pages.unmap();
      return {};
    }
    return pages;
  }

  void retire(Region& region) {
    const Pages pages = region;
    const bool hollow = region.hollow_bytes, reusable = kReuses && !region.segment && !hollow;
    host.withdraw(pages.start);
    live_.erase(pages.start);
    hollow_blocks -= hollow;
    if (!hollow) live_bytes_ -= pages.nbytes;
    if (!reusable) return pages.unmap();
    idle_bytes_ += pages.nbytes;
    idle_by_size_[pages.nbytes].push_back(idle_.insert(idle_.end(), pages));
    trim(kSmallestCache + peak_bytes_ + peak_bytes_ / 4 - live_bytes_);
  }

  Pages reuse(size_t nbytes) {
    auto& blocks = idle_by_size_[nbytes];
    if (blocks.empty()) return {};
    auto pages = *blocks.back();
    idle_.erase(blocks.back());
    blocks.pop_back();
    idle_bytes_ -= nbytes;
    return pages;
  }

  void trim(size_t limit) {
    for (; idle_bytes_ > limit; idle_.pop_front()) {
      idle_.front().unmap();
      idle_by_size_[idle_.front().nbytes].pop_front();
      idle_bytes_ -= idle_.front().nbytes;
    }
  }

  char* take_slot(size_t size) {
    auto& slabs = open_slabs_[size / kSlotAlignment];
    if (slabs.empty()) {
      auto* slab = take_region(kSlab);
      if (!slab) return nullptr;
      slab->slot_size = size;
      // The last bytes stay free, for libraries that load whole vectors.
      for (size_t i = (kSlab - kSlotAlignment) / size; i-- > 0;) slab->free_slots.push_back(i * size);
      slabs.push_back(slab);
    }
    auto& slab = *slabs.back();
    char* data = slab.start + slab.free_slots.back();
    slab.free_slots.pop_back();
    ++slab.slots_in_use;
    if (slab.free_slots.empty()) slabs.pop_back();
    return data;
  }

  // An empty slab stays only while it is the one open slab of its size.
  void give_back_slot(Region& slab, char* data) {
    ASAN_POISON_MEMORY_REGION(data, slab.slot_size);
    auto& slabs = open_slabs_[slab.slot_size / kSlotAlignment];
    if (kReuses && !slab.segment) {
      if (slab.free_slots.empty()) {
        if (slabs.size() == 1 && !slabs[0]->slots_in_use) retire(*std::exchange(slabs, {})[0]);
        slabs.push_back(&slab);
      }
      slab.free_slots.push_back(data - slab.start);
    }
    if (--slab.slots_in_use || (slabs.size() == 1 && slabs[0] == &slab)) return;
    std::erase(slabs, &slab);
    retire(slab);
  }

  Idle idle_;
  std::unordered_map<size_t, std::deque<Idle::iterator>> idle_by_size_;
  std::map<const char*, Region, std::greater<>> live_;
  std::array<std::vector<Region*>, kLargestSlot / kSlotAlignment + 1> open_slabs_;  // have free slots
  size_t live_bytes_ = 0, idle_bytes_ = 0, peak_bytes_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: tensors outlive static destructors
c10::Allocator* stock_allocator = nullptr;

template <class Work>
auto with_pool(Work work) {
  std::lock_guard lock(pool.mutex);
  return work();
}

// oneDNN allocates through the raw interface. That needs data == context, and one deleter for both
// kinds of pointer.
void free_either(void* data) {
  if (!with_pool([&] { return pool.give_back(data); })) stock_allocator->raw_deleter()(data);
}

struct ScopedAllocator final : c10::Allocator {
  at::DataPtr allocate(size_t nbytes) override {
    if (auto untouched = dry::is_on ? allocate_hollow(nbytes) : at::DataPtr()) return untouched;
    auto device = scoped_device();
    if (!nbytes || device < 0) return allocate_for_host(nbytes);
    // This may be scratch space, so the chip's capacity only decides whom to blame.
    void* data = with_pool([&] { return pool.take(nbytes); });
    if (data) return {data, data, &free_either, c10::kCPU};
    check_capacity(device, nbytes);
    throw_out_of_memory(device, nbytes, /*host=*/true);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_either; }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  static at::DataPtr allocate_for_host(size_t nbytes) {
    try {
      return stock_allocator->allocate(nbytes);
    } catch (const c10::Error&) {
      release_pool();
      return stock_allocator->allocate(nbytes);
    }
  }
};

}  // namespace

void install_pool(bool serves_engine) {
  survey_host("");
  install_shared_pages();
  pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); }, [] {
    pool.start_forked_child();
    pool.mutex.unlock();
  });
  if (!serves_engine) return;
  stock_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new ScopedAllocator, /*priority=*/1);
}

void release_pool() {
  with_pool([] { pool.release(); });
}

void survey_host(const std::string& root) {
  with_pool([&] { pool.host.survey(root); });
}

bool host_has_room(size_t nbytes) {
  return with_pool([&] { return pool.has_room(nbytes); });
}

void require_host_memory(size_t nbytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, dry::is_on || host_has_room(nbytes), "The host is out of memory. Tried to allocate ",
                   c10::CachingDeviceAllocator::format_size(nbytes),
                   " on the CPU of the machine that emulates the NPU.");
}

at::DataPtr allocate_hollow(size_t nbytes) {
  void* data = stock_allocator ? with_pool([&] { return pool.take_hollow(nbytes); }) : nullptr;
  return data ? at::DataPtr(data, data, &free_either, c10::kCPU) : at::DataPtr();
}

bool is_hollow(const void* data) {
  std::lock_guard lock(pool.mutex);
  const auto* region = pool.find(data);
  return region && region->hollow_bytes;
}

bool zero_hollow(char* start, size_t nbytes) {
  std::lock_guard lock(pool.mutex);  // or it might be shared meanwhile
  const auto* region = pool.find(start);
  if (!region || !region->hollow_bytes || region->segment) return false;
  zero_sparsely(start, nbytes);
  return true;
}

bool can_fill_hollow(char* start, size_t span, size_t nbytes) {
  std::lock_guard lock(pool.mutex);
  auto* region = pool.find(start);
  if (!region || !region->hollow_bytes) return true;
  if (!pool.host.has_room(nbytes) && !pool.has_room(std::min(nbytes, bytes_to_back(start, span)))) return false;
  if (nbytes >= region->hollow_bytes) pool.make_ordinary(*region);
  return true;
}

bool can_share(const void* data) {
  return SharedPages::find_received(data) || with_pool([&] { return pool.find(data); });
}

std::optional<Ticket> share_memory(const void* data) {
  SharedPages::collect();
  if (auto received = SharedPages::find_received(data)) return received->issue(data);
  std::lock_guard lock(pool.mutex);
  auto* region = pool.find(data);
  TORCH_INTERNAL_ASSERT(region);
  if (!region->segment) {
    if (region->exposures) return std::nullopt;
    ASAN_UNPOISON_MEMORY_REGION(region->start, region->nbytes);
    region->segment = SharedPages::replace(region->start, region->nbytes);
  }
  return region->segment->issue(data);
}

bool expose_to_system(const void* data) {
  std::lock_guard lock(pool.mutex);
  auto* region = pool.find(data);
  if (region && region->slot_size) return false;
  if (region) ++region->exposures;
  return true;
}

void end_exposure(const void* data) {
  std::lock_guard lock(pool.mutex);
  if (auto* region = pool.find(data)) --region->exposures;
}

}  // namespace npu
