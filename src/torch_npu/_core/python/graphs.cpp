// Graphs, and kernels that Python launches, for npu/graphs.py and _kernels/tasks.py.
#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "bridge/aliases.h"
#include "bridge/recorder.h"
#include "python/bindings.h"
#include "runtime/guard.h"

namespace npu::graphs {
namespace {

using Tensors = std::vector<at::Tensor>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

bool dismiss_error() {
  py::gil_scoped_acquire gil;
  try {
    throw;
  } catch (const py::error_already_set& error) {
    return error.matches(PyExc_Exception);
  } catch (...) {  // PyTorch leaves the error of a Python kernel set
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return true;
  }
}

void set_waiter(py::function function) {
  host.dismiss_error = &dismiss_error;
  host.wait = [wait = function.release()](const std::string& what, Host::Poll poll) {
    py::gil_scoped_acquire gil;
    wait(what, py::cpp_function(std::move(poll), Unlocked()));
  };
}

// pybind11's wrapper takes the GIL whenever `function` is called, copied or destroyed.
std::optional<Tensors> defer_function(std::string name, std::function<Tensors(Tensors)> function,
                                      Tensors tensors, const std::vector<size_t>& written, int device,
                                      bool has_results, bool is_repeatable) {
  Tensors outputs;
  for (size_t position : written) outputs.push_back(tensors.at(position));
  auto run = [function = std::make_shared<decltype(function)>(std::move(function)), written,
              has_results](Stack& stack) {
    auto given = stack[0].toTensorVector(), targets = stack[1].toTensorVector();
    for (size_t i = 0; i < written.size(); ++i) given[written[i]] = targets[i];
    auto results = (*function)(std::move(given));
    stack.clear();
    if (has_results) stack.emplace_back(std::move(results));
  };
  Stack stack{std::move(tensors), std::move(outputs)};
  Kernel kernel{.name = std::move(name), .run = std::move(run), .written = 0b10,
                .device = resolve_device(device), .has_results = has_results,
                .is_repeatable = is_repeatable};
  if (!defer(kernel, stack, 2)) return {};
  return has_results ? stack[0].toTensorVector() : Tensors();
}

// Names that the operator lacks are passed over, so that one dict can serve several operators.
void change_arguments(const Graph::Updatable& updatable, const py::dict& changes) {
  auto task = updatable.group->tasks()->front();
  const auto& schema = task.kernel.op->schema();
  for (auto [key, value] : changes) {
    auto position = schema.argumentIndexWithName(py::str(key).cast<std::string>());
    if (!position) continue;
    const auto& argument = schema.arguments()[*position];
    auto& kept = task.arguments[*position];
    try {
      kept = torch::jit::toIValue(value, argument.real_type(), argument.N());
    } catch (const std::exception&) {
      throw py::type_error(c10::str(argument.name(), " of ", schema.name(), " must be a ",
                                    argument.type()->repr_str(), ", but got ",
                                    py::repr(value).cast<std::string>(), "."));
    }
    KernelScope scope(task.kernel);
    map_tensors(kept, [&](const at::Tensor& tensor) {
      return task.kernel.written[*position] ? twin(tensor, tensor.storage()) : kept_for_reading(task.kernel, tensor);
    });
  }
  py::gil_scoped_release unlocked;
  updatable.group->replace(std::make_shared<const std::vector<Task>>(1, std::move(task)));
}

void bind_signals(py::module_& m) {
  using Shared = std::shared_ptr<Signal>;
  py::class_<Signal, Shared>(m, "Signal")
      .def(py::init<>())
      .def_readonly("for_update", &Signal::for_update)
      .def_readwrite("waived", &Signal::waived)
      .def("set", &set_signal, Unlocked())
      .def("record", [](Shared self, c10::Stream stream) { submit(stream, std::array{Step{.sets = self}}); },
           Unlocked())
      .def("wait", [](Shared self, c10::Stream stream) { submit(stream, std::array{Step{.awaits = self}}); },
           Unlocked());
  m.def("set_waiter", &set_waiter);
  m.def("awaited_signals", &awaited_signals);
  m.def("drop_backlogs", &drop_backlogs, Unlocked());
}

void bind_recording(py::module_& m) {
  py::class_<GraphPool, std::shared_ptr<GraphPool>>(m, "GraphPool")
      .def(py::init([](PoolId id, std::optional<UserAllocator> allocator, bool is_mem_pool, bool lends, bool splits) {
             return std::make_shared<GraphPool>(PoolOptions{id, allocator, is_mem_pool, lends, splits});
           }),
           py::arg("id"), py::arg("allocator") = py::none(), py::arg("is_mem_pool") = false,
           py::arg("lends") = false, py::arg("splits") = true);
  py::class_<TaskGroup, std::shared_ptr<TaskGroup>>(m, "TaskGroup");
  py::class_<Graph::Updatable>(m, "Updatable")
      .def_readonly("group", &Graph::Updatable::group)
      .def_readonly("signal", &Graph::Updatable::signal)
      .def("change", &change_arguments);
  py::class_<Graph, std::shared_ptr<Graph>>(m, "Graph")
      .def_readonly("updatable", &Graph::updatable)
      .def("task_names", [](const Graph& self) {
        std::vector<std::string> names;
        for (const auto& group : self.groups) {
          auto tasks = group->tasks();
          for (const auto& task : *tasks) names.push_back(task.kernel.name);
        }
        return names;
      })
      .def("replay", [](std::shared_ptr<Graph> self, c10::Stream stream) { submit(stream, self->steps); },
           Unlocked());
  m.def("begin_capture", &begin_capture);
  m.def("end_capture", &end_capture, Unlocked());
  m.def("begin_group", &begin_group);
  m.def("end_group", &end_group);
  m.def("begin_updatable", &begin_updatable);
  m.def("end_updatable", &end_updatable);
  m.def("begin_update", &begin_update);
  m.def("end_update", &end_update, Unlocked());
}

void bind_launching(py::module_& m) {
  m.def("may_defer", [] { return reasons_to_defer > 0 && !launch_mode.direct; });
  m.def("defers", [](int device) { return defers(resolve_device(device)); });
  m.def("defer", &defer_function, Unlocked());
  m.def("call_on_host", [](c10::Stream stream, std::function<void()> function) {
    auto work = [stream, function = std::make_shared<decltype(function)>(std::move(function))] {
      if (!engine.is_cpu()) engine.stream(stream).synchronize();
      Direct direct;
      (*function)();
    };
    submit(stream, std::array{Step{.work = std::move(work)}});
  }, Unlocked());
  m.def("launch_directly", [](bool direct) { return std::exchange(launch_mode.direct, direct); });
  m.def("predates_capture", [](const at::Tensor& tensor) {
    if (!current_capture() || !on_npu(tensor)) return false;
    const auto* block = block_of(tensor.storage().data_ptr());
    return !owner_of(tensor.storage()) && (!block || block->booked);
  });
  m.def("redirect", &redirect);
  m.def("pinned", [](const at::Tensor& tensor) {
    TORCH_CHECK(on_npu(tensor) && !is_compound(tensor), "Expected a dense npu tensor.");
    return twin(tensor, pin(tensor.storage()));
  });
}

}  // namespace
}  // namespace npu::graphs

void npu::bind_graphs(py::module_& m) {
  graphs::bind_signals(m);
  graphs::bind_recording(m);
  graphs::bind_launching(m);
}
