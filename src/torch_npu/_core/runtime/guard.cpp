#include "runtime/guard.h"

#include <chrono>

#include "runtime/backlog.h"
#include "runtime/chip.h"
#include "runtime/versions.h"
#include "runtime/watch.h"

namespace npu {
namespace {

std::atomic<int> visible_devices{0};
thread_local bool devices_hidden = false;
thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, kMaxDevices> current_stream_ids{};

c10::Stream make_stream(c10::DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kNPU, index}, id);
}

struct DeviceGuard : versions::DeviceGuard {
  c10::DeviceType type() const override { return kNPU; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return devices_hidden ? 0 : visible_devices.load();
  }
  bool lacks_dtype(size_t dtype) const override { return chip.lacked_dtypes[dtype]; }

  c10::Device getDevice() const override { return {kNPU, current_index}; }
  void setDevice(c10::Device device) const override {
    current_index = resolve_device(device.index());
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(resolve_device(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(resolve_device(device.index()), 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool urgent) const override {
    return getNewStream(device, urgent ? -1 : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto previous = getStream(stream.device());
    current_stream_ids[previous.device_index()] = stream.id();
    return previous;
  }
};

// The CPU finishes each operator before it returns, so there is never anything to wait for, and an
// event is the time at which it was recorded.
struct HostGuard : DeviceGuard {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last{0};
    return make_stream(resolve_device(device.index()), ++last);
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "Event device npu:", int(index),
                " does not match recording stream's device ", stream.device(), ".");
    if (!*event) *event = new Clock::time_point;
    time_of(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex index) const override { resolve_device(index); }
};

// Each stream and event is one of the engine's.
struct AcceleratorGuard : DeviceGuard {
  static const DeviceGuardImplInterface& real() {
    return *c10::impl::getDeviceGuardImpl(engine.type);
  }
  static c10::DeviceIndex card(c10::DeviceIndex index) {
    return index < 0 ? index : engine.device(index).index();
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    auto index = resolve_device(device.index());
    return make_stream(index, real().getNewStream(engine.device(index), priority).id());
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    real().record(event, engine.stream(stream), card(index), flag);
  }
  void destroyEvent(void* event, c10::DeviceIndex index) const noexcept override {
    real().destroyEvent(event, card(index));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex index) const override {
    return real().elapsedTime(start, end, card(index));
  }
  void block(void* event, const c10::Stream& stream) const override {
    real().block(event, engine.stream(stream));
  }
  bool queryEvent(void* event) const override { return real().queryEvent(event); }
  bool queryStream(const c10::Stream& stream) const override {
    return real().queryStream(engine.stream(stream));
  }
  void synchronizeEvent(void* event) const override { real().synchronizeEvent(event); }
  void synchronizeStream(const c10::Stream& stream) const override {
    real().synchronizeStream(engine.stream(stream));
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    real().synchronizeDevice(card(resolve_device(index)));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    versions::getDeviceAllocator(kNPU)->recordStream(data, stream);
  }
};

// Takes account of the work that a stream has put off.
template <class Guard>
struct Backlogged : Guard {
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    Guard::record(event, stream, index, flag);
    graphs::record_event(*event, stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    graphs::await_event(event, stream);
    Guard::block(event, stream);
  }
  bool queryEvent(void* event) const override {
    return graphs::is_reached(event) && Guard::queryEvent(event);
  }
  bool queryStream(const c10::Stream& stream) const override {
    return !graphs::has_backlog(stream) && Guard::queryStream(stream);
  }
  void synchronizeEvent(void* event) const override {
    graphs::finish_event("Event.synchronize", event);
    Guard::synchronizeEvent(event);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    if (watch.applies()) watch.check_running(stream.device_index()), watch.notice_sync("Stream.synchronize");
    graphs::finish_stream("Stream.synchronize", stream);
    Guard::synchronizeStream(stream);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    if (watch.applies()) watch.check_running(resolve_device(index));
    graphs::finish_device("torch.npu.synchronize", resolve_device(index));
    Guard::synchronizeDevice(index);
  }
};

// Tells a running check how streams, events and the host wait for each other.
template <class Guard>
struct Heard final : Guard {
  static bool tell(const char* action, void* event, c10::DeviceIndex device, c10::StreamId id) {
    if (auto* current = listener.load()) current->ordered(action, event, device, id);
    return true;
  }
  static bool tell(const char* action, void* event, const c10::Stream& stream) {
    return tell(action, event, stream.device_index(), stream.id());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    Guard::record(event, stream, index, flag);
    tell("record", *event, stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    Guard::block(event, stream);
    tell("wait", event, stream);
  }
  bool queryEvent(void* event) const override {
    return Guard::queryEvent(event) && tell("finish_event", event, -1, -1);
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Guard::queryStream(stream) && tell("finish_stream", nullptr, stream);
  }
  void synchronizeEvent(void* event) const override {
    Guard::synchronizeEvent(event);
    tell("finish_event", event, -1, -1);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Guard::synchronizeStream(stream);
    tell("finish_stream", nullptr, stream);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Guard::synchronizeDevice(index);
    tell("finish_device", nullptr, resolve_device(index), -1);
  }
};

}  // namespace

void install_guard() {
  if (engine.is_cpu()) {
    c10::impl::DeviceGuardImplRegistrar registrar(kNPU, new Heard<Backlogged<HostGuard>>);
  } else {
    c10::impl::DeviceGuardImplRegistrar registrar(kNPU, new Heard<Backlogged<AcceleratorGuard>>);
  }
}

void set_device_count(int count) {
  TORCH_CHECK(0 <= count && count <= kMaxDevices, "At most ", kMaxDevices, " npu devices exist.");
  visible_devices = count;
}

int device_count() { return visible_devices; }

void hide_devices(bool hidden) { devices_hidden = hidden; }

c10::DeviceIndex resolve_device(c10::DeviceIndex index) {
  if (index == -1) index = current_index;
  TORCH_CHECK(0 <= index && index < visible_devices, "Invalid device id: there is no npu:",
              int(index), ", the device count is ", visible_devices.load(),
              ". NPU_EMULATOR_DEVICES and ASCEND_RT_VISIBLE_DEVICES set it.");
  return index;
}

c10::Stream current_stream(c10::DeviceIndex index) {
  return make_stream(index, current_stream_ids[index]);
}

}  // namespace npu
