// The switches of runtime/watch.h, for npu/_sync_debug.py and npu/_recovery.py.
#include "runtime/watch.h"

#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/census.h"
#include "runtime/guard.h"

void npu::bind_watch(py::module_& m) {
  m.def("sync_debug_mode", [] { return watch.sync_mode.load(); });
  m.def("set_sync_debug_mode", [](int mode) { watch.sync_mode = mode, watch.is_on = true; });
  m.def("set_stopped", [](int device, bool stopped) {
    watch.stopped[resolve_device(device)] = stopped, watch.is_on = true;
  });
  m.def("refuses_unsafe", [] { return watch.refuses_unsafe.load(); });
  m.def("refuse_unsafe", [](bool refuses) { watch.refuses_unsafe = refuses, watch.is_on = true; });
  m.def("mark_all_unsafe", [](int device) {
    watch.is_on = true;
    census::each_block([&](Block& block) { block.unsafe |= block.device == device; });
  });
  m.def("is_unsafe", [](const at::Tensor& tensor) {
    const auto* block = block_of(tensor.storage().data_ptr());
    return block && block->unsafe;
  });
  m.def("mark_safe", [](const at::Tensor& tensor) {
    if (auto* block = block_of(tensor.storage().data_ptr())) block->unsafe = false;
  });
}
