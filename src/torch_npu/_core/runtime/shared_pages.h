// Memory that several processes use.
//
// It is System V shared memory, which needs no file descriptor and no room in /dev/shm. The kernel
// frees a segment when the last process unmaps it or dies.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <tuple>

namespace npu {

// What another process needs to find a byte: the segment, proof that it is the same one, the offset.
using Ticket = std::tuple<int, uint64_t, size_t>;

class SharedPages {
 public:
  // Puts a segment under these pages, which keep their addresses and contents. Other threads may
  // go on using them, except as the target of a system call. The caller unmaps the pages.
  static std::unique_ptr<SharedPages> replace(char* start, size_t nbytes);
  // Maps the ticket's segment, unless an earlier ticket has, and uses the ticket up.
  static std::shared_ptr<SharedPages> receive(const Ticket& ticket);
  // The received segment that has this byte, or null.
  static std::shared_ptr<SharedPages> find_received(const void* data);
  // Lets go of segments that were kept only for tickets which have been used since.
  static void collect();
  ~SharedPages();

  char* start() const { return start_; }
  size_t nbytes() const { return nbytes_; }
  // The segment lasts until the ticket is used, or this process ends.
  Ticket issue(const void* data);

  // The page after the data.
  struct Footer {
    uint64_t proof;
    std::atomic<int64_t> unused_tickets;
  };

 private:
  SharedPages(int id, char* start, size_t nbytes, Footer* footer, bool received)
      : id_(id), start_(start), nbytes_(nbytes), footer_(footer), received_(received) {}

  const int id_;
  char* const start_;
  const size_t nbytes_;
  Footer* const footer_;
  const bool received_;
};

// Call this before the pool's own fork handlers are registered: the pool's lock is the outer one.
void install_shared_pages();

}  // namespace npu
