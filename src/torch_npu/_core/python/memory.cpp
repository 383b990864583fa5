// Memory that has users beside its storage: collectives, exports and other processes.
#include <torch/csrc/utils/pybind.h>

#include "bridge/aliases.h"
#include "python/bindings.h"
#include "runtime/pool.h"

namespace npu {
namespace {

at::Tensor anchor(const at::Tensor& tensor, bool booked) {
  if (!on_npu(tensor) || !tensor.has_storage() || tensor.is_nested() || tensor.is_quantized() ||
      tensor._is_zerotensor()) {
    return tensor;
  }
  check_fits_storage(tensor);
  const auto& storage = tensor.storage();
  auto memory = booked ? share_booked(storage) : share(storage, storage.device());
  return twin(tensor, c10::Storage({}, storage.nbytes(), std::move(memory), allocator()));
}

at::Tensor receive_memory(const Ticket& ticket, int64_t nbytes) {
  auto segment = SharedPages::receive(ticket);
  size_t offset = std::get<2>(ticket);
  TORCH_CHECK(nbytes > 0 && offset <= segment->nbytes() && size_t(nbytes) <= segment->nbytes() - offset,
              "The description of this shared npu tensor is damaged.");
  auto bytes = engine.borrow(segment->start() + offset, {nbytes}, {1}, at::kByte, 0);
  bytes.storage().set_data_ptr_noswap(
      {bytes.data_ptr(), new auto(segment),
       [](void* held) { delete static_cast<std::shared_ptr<SharedPages>*>(held); }, c10::kCPU});
  return bytes;
}

}  // namespace

void bind_memory(py::module_& m) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  m.def("anchor", &anchor, py::arg("tensor"), py::kw_only(), py::arg("booked"));
  m.def("make_dense", [](const at::Tensor& tensor) { make_dense(tensor.storage()); });
  m.def("impose_layout", [](const at::Tensor& bytes, std::shared_ptr<Layout> layout) {
    impose_layout(bytes.storage(), std::move(layout));
  });
  m.def("can_share", [](const at::Tensor& bytes) { return can_share(bytes.const_data_ptr()); });
  m.def("share_memory", [](const at::Tensor& bytes) { return share_memory(bytes.const_data_ptr()); }, unlocked);
  m.def("receive_memory", &receive_memory);
  m.def("collect_shared_memory", &SharedPages::collect);
  m.def("expose_to_system", [](const at::Tensor& data) { return expose_to_system(data.const_data_ptr()); });
  m.def("end_exposure", [](const at::Tensor& data) { end_exposure(data.const_data_ptr()); });
  m.def("survey_host", &survey_host);
}

}  // namespace npu
