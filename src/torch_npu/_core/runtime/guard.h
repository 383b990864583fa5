// Devices, streams and events.
#pragma once

#include "runtime/engine.h"

namespace npu {

void install_guard();
void set_device_count(int count);
int device_count();
// Makes PyTorch see no device from this thread, for as long as it starts its autograd threads.
void hide_devices(bool hidden);
// Checks an index, and turns -1 into the current device.
c10::DeviceIndex resolve_device(c10::DeviceIndex index);
c10::Stream current_stream(c10::DeviceIndex index);
// The number that stands for a raw handle, as in `Stream.npu_stream`.
inline uint64_t stream_handle(c10::Stream stream) { return uint64_t(stream.device_index() + 1) << 40 | stream.id(); }

}  // namespace npu
