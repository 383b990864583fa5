#include "runtime/shared_pages.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <cstring>
#include <map>
#include <mutex>
#include <random>

#include "runtime/host.h"

namespace npu {
namespace {

constexpr size_t kMovedAtOnce = 32 << 20;  // the host holds this much twice

struct Segments {
  std::mutex mutex;
  std::map<std::pair<int, uint64_t>, std::weak_ptr<SharedPages>> received;
  std::map<const char*, std::pair<size_t, std::weak_ptr<SharedPages>>> received_by_start;
  std::vector<SharedPages::Footer*> awaited;  // of segments that nothing here uses any more
};

Segments& segments = *new Segments;  // never destroyed: tensors outlive static destructors

// While pages are copied they are read-only. A thread that writes to one faults, waits in this
// handler, and tries again. That holds for every writer, including compiled kernels and the users
// of an exported pointer, and costs nothing at other times.
namespace freezing {

std::atomic<bool> active = false;
// A fault may reach the handler after the copy. A real one uses these up, and is then passed on.
std::atomic<int> retries = 0;
struct sigaction outer;

void handle(int, siginfo_t* fault, void*) {
  int saved = errno;
  if (fault->si_code == SEGV_ACCERR && (active || retries-- > 0)) {
    for (timespec pause{0, 100'000}; active;) nanosleep(&pause, nullptr);
  } else {
    sigaction(SIGSEGV, &outer, nullptr);
    outer = {};  // the default, in case that handler leads back here
    if (fault->si_code <= 0) raise(SIGSEGV);  // it was sent, so it will not come again
  }
  errno = saved;
}

void begin() {
  struct sigaction ours = {}, before;
  ours.sa_sigaction = &handle;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &ours, &before);
  if (before.sa_sigaction != &handle) outer = before;
  retries = 1 << 14;
  active = true;
}

}  // namespace freezing

// Pages of zeros stay unwritten.
void copy_pages(char* to, const char* from, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += kPage) {
    if (from[at] || std::memcmp(from + at, from + at + 1, kPage - 1)) std::memcpy(to + at, from + at, kPage);
  }
}

[[noreturn]] void cannot_share(int error) {
  TORCH_CHECK(false, "Cannot share npu memory with another process: ", std::strerror(error), ".",
              error == ENOSPC || error == EINVAL
                  ? " Raise the limits on System V shared memory (sysctl kernel.shmmni, kernel.shmall "
                    "and kernel.shmmax), or send views of fewer, larger tensors."
                  : "");
}

}  // namespace

std::unique_ptr<SharedPages> SharedPages::replace(char* start, size_t nbytes) {
  int id = shmget(IPC_PRIVATE, nbytes + kPage, IPC_CREAT | SHM_NORESERVE | 0600);
  if (id < 0) cannot_share(errno);
  auto* fresh = static_cast<char*>(shmat(id, nullptr, 0));
  int error = errno;
  shmctl(id, IPC_RMID, nullptr);  // Linux still lets others attach
  if (fresh == MAP_FAILED) cannot_share(error);
  std::random_device random;
  auto* footer = new (fresh + nbytes) Footer{uint64_t{random()} << 32 | random(), 0};

  freezing::begin();
  auto thaw = c10::make_scope_exit([] { freezing::active = false; });
  for (size_t at = 0; at < nbytes; at += kMovedAtOnce) {
    size_t length = std::min(kMovedAtOnce, nbytes - at);
    bool frozen = !mprotect(start + at, length, PROT_READ);
    if (frozen) copy_pages(fresh + at, start + at, length);
    if (!frozen || mremap(fresh + at, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start + at) == MAP_FAILED) {
      error = errno;
      mprotect(start + at, length, PROT_READ | PROT_WRITE);
      munmap(fresh + at, nbytes + kPage - at);
      cannot_share(error);
    }
  }
  return std::unique_ptr<SharedPages>(new SharedPages(id, start, nbytes, footer, /*received=*/false));
}

std::shared_ptr<SharedPages> SharedPages::receive(const Ticket& ticket) {
  const auto& [id, proof, offset] = ticket;
  std::shared_ptr<SharedPages> segment;
  std::lock_guard lock(segments.mutex);
  if (auto known = segments.received.find({id, proof}); known != segments.received.end()) {
    segment = known->second.lock();
  }
  if (!segment) {
    constexpr auto kGone =
        "The memory of this npu tensor is gone. Its sender must run on this machine, as the same "
        "user, until the tensor has been received.";
    auto* start = static_cast<char*>(shmat(id, nullptr, 0));
    if (start == MAP_FAILED && errno == ENOMEM) cannot_share(errno);
    TORCH_CHECK(start != MAP_FAILED, kGone);
    shmid_ds status = {};
    shmctl(id, IPC_STAT, &status);
    size_t nbytes = status.shm_segsz - kPage;
    auto* footer = reinterpret_cast<Footer*>(start + nbytes);
    bool same = status.shm_segsz > kPage && nbytes % kPage == 0 && footer->proof == proof;
    if (!same) shmdt(start);
    TORCH_CHECK(same, kGone);
    segment.reset(new SharedPages(id, start, nbytes, footer, /*received=*/true));
    segments.received[{id, proof}] = segment;
    segments.received_by_start[start] = {nbytes, segment};
  }
  auto& unused = segment->footer_->unused_tickets;  // one ticket may serve several receivers
  for (auto count = unused.load(); count > 0 && !unused.compare_exchange_weak(count, count - 1);) {}
  return segment;
}

std::shared_ptr<SharedPages> SharedPages::find_received(const void* data) {
  auto* byte = static_cast<const char*>(data);
  std::lock_guard lock(segments.mutex);
  auto found = segments.received_by_start.upper_bound(byte);
  if (found == segments.received_by_start.begin()) return nullptr;
  const auto& [start, entry] = *--found;
  return byte < start + entry.first ? entry.second.lock() : nullptr;
}

void SharedPages::collect() {
  std::lock_guard lock(segments.mutex);
  std::erase_if(segments.awaited, [](Footer* footer) { return !footer->unused_tickets && !munmap(footer, kPage); });
}

SharedPages::~SharedPages() {
  std::lock_guard lock(segments.mutex);
  if (received_) {
    auto known = segments.received.find({id_, footer_->proof});
    if (known != segments.received.end() && known->second.expired()) segments.received.erase(known);
    segments.received_by_start.erase(start_);
    munmap(start_, nbytes_);
  }
  if (footer_->unused_tickets) {
    segments.awaited.push_back(footer_);  // any mapped page keeps all of it
  } else {
    munmap(footer_, kPage);
  }
}

Ticket SharedPages::issue(const void* data) {
  ++footer_->unused_tickets;
  return {id_, footer_->proof, static_cast<const char*>(data) - start_};
}

void install_shared_pages() {
  auto unlock = [] { segments.mutex.unlock(); };
  pthread_atfork([] { segments.mutex.lock(); }, unlock, unlock);
}

}  // namespace npu
