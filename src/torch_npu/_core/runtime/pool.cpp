#include "runtime/pool.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <deque>
#include <fstream>
#include <list>

#include "runtime/ledger.h"

namespace npu {
namespace {

constexpr size_t kPage = 4 << 10, kHugePage = 2 << 20;
constexpr size_t kSmallestPooled = 64 << 10;  // malloc reuses smaller blocks well
constexpr size_t kSmallestCache = 256 << 20;
constexpr size_t kSmallestChecked = 64 << 20;  // worth asking the kernel what is free

// Eight sizes per doubling, so that similar shapes share blocks.
size_t size_class(size_t nbytes) {
  size_t step = std::max(kPage, std::bit_floor(nbytes) / 8);
  return (nbytes + step - 1) / step * step;
}

size_t read_number(const char* path, std::string_view after = "") {
  std::ifstream file(path);
  for (std::string word; !after.empty() && file >> word && word != after;) {}
  size_t number;
  return file >> number ? number : SIZE_MAX >> 10;
}

// Linux grants any mapping and kills the process when it is touched, so ask first. Blocks that
// nobody has touched yet still look available, so `held` is also checked against the total.
bool host_can_give(size_t nbytes, size_t held) {
  static const size_t total =
      std::min({read_number("/proc/meminfo", "MemTotal:") << 10,
                read_number("/sys/fs/cgroup/memory.max"),
                read_number("/sys/fs/cgroup/memory/memory.limit_in_bytes")});
  return held + nbytes <= total &&
         (nbytes < kSmallestChecked || nbytes <= read_number("/proc/meminfo", "MemAvailable:") << 10);
}

void* map_block(size_t nbytes) {
  size_t slack = nbytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, nbytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (!slack) return mapped;
  size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + head;
  if (head) munmap(mapped, head);
  munmap(start + nbytes, slack - head);
  madvise(start, nbytes, MADV_HUGEPAGE);
  return start;
}

class Pool {
 public:
  std::mutex mutex;

  void* take(size_t wanted) {
    size_t nbytes = size_class(wanted);
    std::lock_guard lock(mutex);
    void* data = reuse(nbytes);
    if (!data) {
      if (!host_can_give(nbytes, live_bytes_ + idle_bytes_)) trim(0);
      if (!host_can_give(nbytes, live_bytes_) || !(data = map_block(nbytes))) return nullptr;
    }
    live_.emplace(data, nbytes);
    live_bytes_ += nbytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    return data;
  }

  bool give_back(void* data) {
    if (reinterpret_cast<uintptr_t>(data) % kPage) return false;
    std::lock_guard lock(mutex);
    auto entry = live_.extract(data);
    if (!entry) return false;
    size_t nbytes = entry.mapped();
    live_bytes_ -= nbytes;
    idle_bytes_ += nbytes;
    idle_by_size_[nbytes].push_back(idle_.insert(idle_.end(), {data, nbytes}));
    trim(kSmallestCache + peak_bytes_ + peak_bytes_ / 4 - live_bytes_);
    return true;
  }

  void release() {
    std::lock_guard lock(mutex);
    trim(0);
    peak_bytes_ = live_bytes_;
  }

 private:
  using Idle = std::list<std::pair<void*, size_t>>;  // oldest first

  void* reuse(size_t nbytes) {
    auto& blocks = idle_by_size_[nbytes];
    if (blocks.empty()) return nullptr;
    void* data = blocks.back()->first;
    idle_.erase(blocks.back());
    blocks.pop_back();
    idle_bytes_ -= nbytes;
    return data;
  }

  void trim(size_t limit) {
    for (; idle_bytes_ > limit; idle_.pop_front()) {
      auto [data, nbytes] = idle_.front();
      munmap(data, nbytes);
      idle_by_size_[nbytes].pop_front();
      idle_bytes_ -= nbytes;
    }
  }

  Idle idle_;
  std::unordered_map<size_t, std::deque<Idle::iterator>> idle_by_size_;
  std::unordered_map<void*, size_t> live_;
  size_t live_bytes_ = 0, idle_bytes_ = 0, peak_bytes_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: tensors outlive static destructors
c10::Allocator* stock_allocator = nullptr;

// oneDNN allocates through the raw interface. That needs data == context, and one deleter for both
// kinds of pointer.
void free_either(void* data) {
  if (!pool.give_back(data)) stock_allocator->raw_deleter()(data);
}

struct ScopedAllocator final : c10::Allocator {
  at::DataPtr allocate(size_t nbytes) override {
    if (nbytes < kSmallestPooled || scoped_device() < 0) return stock_allocator->allocate(nbytes);
    check_capacity(scoped_device(), nbytes);
    void* data = pool.take(nbytes);
    if (!data) throw_out_of_memory(scoped_device(), nbytes, /*host=*/true);
#ifdef __SANITIZE_ADDRESS__  // pooled blocks would hide overruns
    pool.give_back(data);
    return stock_allocator->allocate(nbytes);
#endif
    return {data, data, &free_either, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_either; }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

}  // namespace

void install_pool() {
  stock_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new ScopedAllocator, /*priority=*/1);
  auto unlock = [] { pool.mutex.unlock(); };
  pthread_atfork([] { pool.mutex.lock(); }, unlock, unlock);
}

void release_pool() { pool.release(); }

}  // namespace npu
