#include "runtime/hooks.h"

#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>

#include "runtime/allocator.h"
#include "runtime/generator.h"
#include "runtime/guard.h"
#include "runtime/pool.h"
#include "runtime/versions.h"

namespace npu {
namespace {

// Ordinary memory whose addresses are remembered, so that is_pinned() can answer.
class PinnedAllocator final : public versions::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* instance = new PinnedAllocator;
    return *instance;
  }

  at::DataPtr allocate(size_t nbytes) override {
    require_host_memory(nbytes = std::max<size_t>(nbytes, 1));
    auto* data = static_cast<char*>(c10::alloc_cpu(nbytes));
    std::lock_guard lock(mutex_);
    start_by_end_[data + nbytes] = data;
    return {data, data, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
  bool holds(const void* data) {
    std::lock_guard lock(mutex_);
    auto range = start_by_end_.upper_bound(data);
    return range != start_by_end_.end() && range->second <= data;
  }

  // Copies finish before they return, so no block waits for a stream, and none is cached.
  bool record_event(void* data, void*, c10::Stream) override { return holds(data); }
  void empty_cache() override {}
  at::HostStats get_stats() override { no_stats(); }
  void reset_accumulated_stats() override { no_stats(); }
  void reset_peak_stats() override { no_stats(); }

 private:
  // A data loader forks its workers while another thread pins batches.
  PinnedAllocator() {
    auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, unlock);
  }

  [[noreturn]] static void no_stats() {
    C10_THROW_ERROR(NotImplementedError, "The npu emulator keeps no pinned-memory statistics.");
  }

  static void release(void* data) {
    std::lock_guard lock(mutex_);
    get().start_by_end_.erase(get().start_by_end_.upper_bound(data));
    c10::free_cpu(data);
  }

  static inline std::mutex mutex_;
  std::map<const void*, const void*> start_by_end_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  static const at::AcceleratorHooksInterface& accelerator() {
    at::globalContext().lazyInitDevice(engine.type);
    return at::globalContext().getAcceleratorHooksInterface(engine.type);
  }
  static const c10::impl::DeviceGuardImplInterface& guard() {
    return *c10::impl::getDeviceGuardImpl(kNPU);
  }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return guard().getDevice().index(); }
  void setCurrentDevice(c10::DeviceIndex device) const override {
    guard().setDevice({kNPU, device});
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return device < 0 ? -1 : guard().exchangeDevice({kNPU, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  c10::Device getDeviceFromPtr(void*) const override { return guard().getDevice(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return engine.is_cpu() ? &PinnedAllocator::get() : accelerator().getPinnedMemoryAllocator();
  }
  bool isPinnedPtr(const void* data) const override {
    return engine.is_cpu() ? PinnedAllocator::get().holds(data) : accelerator().isPinnedPtr(data);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

}  // namespace

void install_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  versions::setHostAllocator(kNPU, engine.is_cpu() ? &PinnedAllocator::get()
                                                   : versions::getHostAllocator(engine.type));
}

}  // namespace npu
