// The Python module. native.pyi declares it.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/aliases.h"
#include "bridge/attention.h"
#include "bridge/autocast.h"
#include "bridge/bridge.h"
#include "bridge/copies.h"
#include "bridge/factories.h"
#include "python/bindings.h"
#include "runtime/generator.h"
#include "runtime/guard.h"
#include "runtime/hooks.h"
#include "runtime/launch_mode.h"
#include "runtime/ledger.h"
#include "runtime/pool.h"
#include "runtime/sources.h"
#include "runtime/chip.h"
#include "runtime/versions.h"

namespace npu {
namespace {

using namespace pybind11::literals;
using Integers = std::vector<int64_t>;

// Callbacks run on any thread and until the process ends, so their functions are never released.
py::handle keep(py::function function) { return function.release(); }

py::object to_python(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? to_python(tensor.item()) : py::cast(tensor);
  }
  if (value.isBoolList()) return py::cast(value.toBoolList().vec());
  if (value.isList()) return py::cast(value.toIntVector());
  return constant_to_python(value);
}

std::shared_ptr<Plan> read_plan(py::handle source) {
  if (source.is_none()) return nullptr;
  auto plan = std::make_shared<Plan>();
  for (auto buffer : source.attr("buffers")) {
    // A copy without the Python object, so that dropping a plan needs no GIL.
    auto constant = buffer.attr("constant").cast<std::optional<at::Tensor>>();
    plan->buffers.push_back({buffer.attr("sizes").cast<Integers>(),
                             buffer.attr("strides").cast<Integers>(),
                             buffer.attr("dtype").cast<at::ScalarType>(),
                             buffer.attr("zeroed").cast<bool>(),
                             buffer.attr("blocked").cast<bool>(),
                             constant ? constant->tensor_data() : at::Tensor()});
  }
  for (auto launch : source.attr("launches")) {
    plan->launches.push_back({launch.attr("function").cast<uintptr_t>(),
                              launch.attr("slots").cast<Integers>(),
                              launch.attr("words").cast<Integers>(),
                              launch.attr("tasks").cast<int64_t>(),
                              launch.attr("threads").cast<int64_t>()});
  }
  plan->results = source.attr("results").cast<Integers>();
  plan->complaints = source.attr("complaints").cast<std::vector<std::string>>();
  return plan;
}

std::shared_ptr<Launcher> make_launcher(py::function function, int64_t patience) {
  return std::make_shared<Launcher>(
      [planner = keep(function)](auto arguments, c10::Device device, const Blocking* blocking, bool contiguous) {
        py::gil_scoped_acquire gil;
        py::list values;
        for (const auto& argument : arguments) values.append(to_python(argument));
        auto plan = read_plan(planner(device, values, blocking ? py::cast(*blocking) : py::none(), contiguous));
        if (plan && blocking) plan->layout = blocking->layout;
        return plan;
      },
      patience);
}

void choose(Route& route, const std::string& name, py::handle value) {
  auto positions = [&] {
    Route::Positions chosen;
    for (auto position : value.cast<Integers>()) chosen.set(position);
    return chosen;
  };
  if (name == "host_arguments") route.host_arguments = positions();
  else if (name == "host_scalars") route.host_scalars = positions();
  else if (name == "also_written") route.written |= positions();
  else if (name == "float32_arguments") route.float32_arguments = positions();
  else if (name == "float32_results") route.float32_results = positions();
  else if (name == "blocked_arguments") route.blocked_arguments = positions();
  else if (name == "for_parts") route.for_parts = c10::parseDispatchKey(py::str(value));
  else if (name == "widens_float16") route.widens_float16 = value.cast<bool>();
  else if (name == "widens_bfloat16") route.widens_bfloat16 = value.cast<bool>();
  else if (name == "rows_argument") route.rows_argument = value.cast<int>();
  else if (name == "flag_argument") route.flag_argument = value.cast<int>();
  else if (name == "widens_for_scalars") route.widens_for_scalars = value.cast<bool>();
  else if (name == "reads_requires_grad") route.reads_requires_grad = value.cast<bool>();
  else if (name == "inherits_format") route.inherits_format = value.cast<bool>();
  else if (name == "python_kernel") route.python_kernel = value.cast<bool>();
  else if (name == "python_on_npu") route.python_on_npu = value.cast<bool>();
  else if (name == "python_retry") route.python_retry = value.cast<bool>();
  else if (name == "mixed_devices") route.mixed_devices = c10::parseDispatchKey(py::str(value));
  else if (name == "absent_on_chip") route.absent_on_chip = value.cast<bool>();
  else if (name == "falls_back") route.falls_back = value.cast<bool>();
  else if (name == "launcher") route.launcher = value.cast<std::shared_ptr<Launcher>>();
  else if (name == "smallest_planned") route.smallest_planned = value.cast<int64_t>();
  else throw py::type_error("A route has no choice named " + name);
}

void bridge(const std::string& name, const std::string& key, const py::kwargs& choices) {
  auto op = find_operator(name);
  Route route(op);
  for (auto [choice, value] : choices) choose(route, choice.cast<std::string>(), value);
  register_bridge(op, c10::parseDispatchKey(key), std::move(route));
}

const c10::Storage& npu_storage(const at::Tensor& tensor) {
  TORCH_CHECK(on_npu(tensor), "Expected an npu tensor, but got one on ", tensor.device(), ".");
  TORCH_CHECK(tensor.has_storage(), "A ", tensor.layout(), " tensor has no storage format.");
  return tensor.storage();
}

void bind_storage(py::module_& m) {
  py::class_<Layout, std::shared_ptr<Layout>>(m, "Layout")
      .def(py::init([](int format, const Integers& sizes, const Integers& strides, int64_t dim,
                       int64_t block, int64_t numel, int64_t itemsize, bool survives_clone,
                       std::optional<Layout::Region> padded_rows,
                       std::optional<Layout::Region> last_blocks) {
        return Layout{format, at::DimVector(sizes.begin(), sizes.end()),
                      at::DimVector(strides.begin(), strides.end()), dim, block, numel, itemsize,
                      survives_clone, padded_rows, last_blocks};
      }))
      .def_property_readonly("sizes", [](const Layout& self) { return at::IntArrayRef(self.sizes); })
      .def_property_readonly("strides", [](const Layout& self) { return at::IntArrayRef(self.strides); })
      .def_readonly("blocked_dim", &Layout::blocked_dim)
      .def_readonly("block", &Layout::block)
      .def_readonly("itemsize", &Layout::itemsize);
  m.def("empty_with_layout", [](std::shared_ptr<Layout> layout, at::ScalarType dtype, int device) {
    return empty_with_layout(layout, dtype, resolve_device(device));
  });
  m.def("describe_storage", [](const at::Tensor& tensor) -> py::tuple {
    const auto& storage = npu_storage(tensor);
    auto* block = block_of(storage.data_ptr());
    if (!block || block->format == kUnlabelled) {
      return py::make_tuple(default_format(tensor.dim()), tensor.sizes(), storage.nbytes(), py::none());
    }
    return py::make_tuple(block->format, at::IntArrayRef(block->shape), block->nbytes,
                          std::const_pointer_cast<Layout>(block->layout));
  });
  m.def("label_storage", [](const at::Tensor& tensor, int format, const Integers& shape) {
    auto* block = block_of(npu_storage(tensor).data_ptr());
    TORCH_CHECK(block && !block->layout, "This tensor's storage cannot be relabelled.");
    block->label(shape);
    block->format = format;
  });
  m.def("swap_memory", [](const at::Tensor& a, const at::Tensor& b) {
    TORCH_CHECK(npu_storage(a).nbytes() == npu_storage(b).nbytes() && a.device() == b.device());
    std::swap(a.storage().mutable_data_ptr(), b.storage().mutable_data_ptr());
  });
  m.def("physical_bytes", [](const at::Tensor& tensor) {
    const auto& storage = npu_storage(tensor);
    auto* block = block_of(storage.data_ptr());
    int64_t nbytes = block ? block->nbytes : storage.nbytes();
    note_bypass(storage.data_ptr());
    auto bytes = engine.borrow(storage.mutable_data(), {nbytes}, {1}, at::kByte, tensor.get_device());
    auto& data = bytes.storage().mutable_data_ptr();
    data = share(storage, data.device());
    return bytes;
  });
  m.def("set_serializers", [](py::function save, py::function load) {
    using Metadata = std::unordered_map<std::string, bool>;
    torch::jit::TensorBackendMetaRegistry(
        kNPU,
        [save = keep(save)](const at::Tensor& tensor, Metadata& metadata) {
          py::gil_scoped_acquire gil;
          metadata.merge(save(tensor).cast<Metadata>());
        },
        [load = keep(load)](const at::Tensor& tensor, Metadata& metadata) {
          py::gil_scoped_acquire gil;
          load(tensor, metadata);
        });
  });
}

void bind_chip(py::module_& m) {
  py::enum_<Rule>(m, "Rule")
      .value("MIXED_DEVICES", Rule::kMixedDevices)
      .value("LACKED_DTYPE", Rule::kLackedDtype)
      .value("DOUBLE_CAST", Rule::kDoubleCast)
      .value("MEMORY_FORMAT", Rule::kMemoryFormat)
      .value("COPY_RANK", Rule::kCopyRank)
      .value("NO_SPARSE_KERNEL", Rule::kNoSparseKernel)
      .value("FALLBACK", Rule::kFallback)
      .value("OVERDRAWN", Rule::kOverdrawn)
      .value("OUT_OF_MEMORY", Rule::kOutOfMemory)
      .value("WAIT_IN_CAPTURE", Rule::kWaitInCapture)
      .value("FALLBACK_IN_CAPTURE", Rule::kFallbackInCapture)
      .value("SEED_IN_CAPTURE", Rule::kSeedInCapture)
      .value("RESEED_IN_CAPTURE", Rule::kReseedInCapture);
  py::class_<Chip>(m, "Chip")
      .def_readwrite("double_gives_float", &Chip::double_gives_float)
      .def_readwrite("ignores_channels_last", &Chip::ignores_channels_last)
      .def_readwrite("fragments", &Chip::fragments)
      .def_readwrite("allow_internal_format", &Chip::allow_internal_format)
      .def("set_lacked", [](Chip& self, at::ScalarType dtype, bool lacked) {
        self.lacked_dtypes[size_t(dtype)] = lacked;
      })
      .def("set_callbacks", [](Chip& self, py::function inherit, py::function judge) {
        self.inherit_format = [inherit = keep(inherit)](const auto& result, const auto& input) {
          py::gil_scoped_acquire gil;
          return inherit(result, input).template cast<at::Tensor>();
        };
        self.judge = [judge = keep(judge)](Rule rule, const std::string& detail) {
          py::gil_scoped_acquire gil;
          judge(rule, detail);
        };
      });
  m.attr("chip") = py::cast(&chip, py::return_value_policy::reference);
}

void bind_operators(py::module_& m) {
  py::class_<Blocking>(m, "Blocking")
      .def_property_readonly("layout", [](const Blocking& self) {
        return std::const_pointer_cast<Layout>(self.layout);
      })
      .def_readonly("slots", &Blocking::slots)
      .def_readonly("inherited", &Blocking::inherited);
  py::class_<Launcher, std::shared_ptr<Launcher>>(m, "Launcher")
      .def(py::init(&make_launcher))
      .def_property_readonly("runs", &Launcher::runs);
  m.def("launch_kernel", [](uintptr_t function, const Integers& words, int64_t tasks, int64_t threads) {
    launch_on_cpu({function, {}, {}, tasks, threads}, words.data());
  }, py::call_guard<py::gil_scoped_release>());
  m.def("blocks_of", [](const at::Tensor& view) -> py::object {
    auto [blocks, layout] = Aliases::blocks_of(view);
    if (!layout) return py::none();
    return py::make_tuple(reinterpret_cast<uintptr_t>(blocks), std::const_pointer_cast<Layout>(layout));
  });
  m.def("unpack_blocks", &Aliases::unpack, py::call_guard<py::gil_scoped_release>());
  m.def("front_attention", [](const std::string& key, const std::string& python_key) {
    front_attention(c10::parseDispatchKey(key), c10::parseDispatchKey(python_key));
  });
  m.def("repeat_attention", &repeat_attention);
  m.def("suspend_kernels", &suspend_kernels);
  m.def("set_copy_launcher", &set_copy_launcher);
  m.def("set_cast_launcher", &set_cast_launcher);
  m.def("bridge", &bridge);
  m.def("reuse_kernel", [](const std::string& name, const std::string& key, const std::string& source) {
    reuse_kernel(find_operator(name), c10::parseDispatchKey(key), c10::parseDispatchKey(source));
  });
  py::enum_<CastPolicy>(m, "CastPolicy")
      .value("LOWER", CastPolicy::kLower)
      .value("FLOAT32", CastPolicy::kFloat32)
      .value("FLOAT32_DTYPE", CastPolicy::kFloat32Dtype)
      .value("PROMOTE", CastPolicy::kPromote);
  m.def("autocast", [](const std::string& name, CastPolicy policy) {
    register_autocast(find_operator(name), policy);
  });
  m.def("engine_alias", [](const at::Tensor& tensor) {
    TORCH_CHECK(!layout_of(npu_storage(tensor)), "A private-format tensor has no zero-copy alias.");
    note_bypass(tensor.storage().data_ptr());
    return Aliases(tensor.get_device()).open(tensor, Aliases::kWrite);
  });
  m.def("adopt", [](const at::Tensor& tensor, int device, bool booked) {
    std::optional<graphs::Direct> unbooked;
    if (!booked) unbooked.emplace(graphs::Direct::kUnbooked);
    auto restore = c10::make_scope_exit([outer = std::exchange(keeps_address, true)] { keeps_address = outer; });
    return Aliases(resolve_device(device)).adopt(tensor);
  }, "tensor"_a, "device"_a, "booked"_a = true);
}

void bind_runtime(py::module_& m) {
  m.def("install", [](bool cuda_engine, size_t memory) {
    engine.type = cuda_engine ? c10::kCUDA : c10::kCPU;
    set_capacity(memory);
    install_pool(/*serves_engine=*/engine.is_cpu());
    install_allocator();
    install_guard();
    install_hooks();
    install_factories();
    install_copies();
    install_attention();
    install_bridge_fallback();
    install_autocast_fallthrough();
    versions::install_autograd_fallback();
  });
  m.def("set_device_count", &set_device_count);
  m.def("start_autograd_without_devices", [] {
    hide_devices(true);
    auto show = c10::make_scope_exit([] { hide_devices(false); });
    torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
  }, py::call_guard<py::gil_scoped_release>());
  m.def("require_lazy_init", [] { torch::utils::set_requires_device_init(kNPU, true); });
  m.def("set_memory_fraction", [](int device, double fraction) {
    set_memory_fraction(resolve_device(device), fraction);
  });
  m.def("set_overdraft_limit", &set_overdraft_limit);
  m.def("publish_reserved", [](uintptr_t address) { publish_reserved(reinterpret_cast<int64_t*>(address)); });
  m.def("take_peak_memory", [](int device) { return take_peak_memory(resolve_device(device)); });
  m.def("default_generator", [](int device) { return default_generator(device); });
  m.def("derive_generator", [](int device) { return derive_generator({}, resolve_device(device)); });
}

}  // namespace
}  // namespace npu

PYBIND11_MODULE(native, m) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });
  npu::bind_runtime(m);
  npu::bind_statistics(m);
  npu::bind_storage(m);
  npu::bind_memory(m);
  npu::bind_chip(m);
  npu::bind_alerts(m);
  npu::bind_operators(m);
  npu::bind_graphs(m);
  npu::bind_allocation(m);
  npu::bind_watch(m);
  npu::bind_waiting(m);
  npu::bind_process_group(m);
  npu::bind_observer(m);
  npu::bind_programs(m);
  npu::bind_dry_run(m);
}
