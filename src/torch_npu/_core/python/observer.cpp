// Shows operator calls to `npu-emulator check`. It rides on the profiler's callbacks, which cost
// nothing until one is added, see every thread, and leave dispatch as it is. Only calls that may
// matter go on to Python.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "bridge/dispatch.h"
#include "python/bindings.h"
#include "runtime/allocator.h"
#include "runtime/backlog.h"
#include "runtime/guard.h"
#include "runtime/listener.h"

namespace npu::observer {

// emulator/check/_operators.py explains these.
enum class Level { kView, kKernel, kComposite };

struct Operator {
  std::string name;
  Level level;
  py::handle facts;
  bool always_matters, makes_values;
  std::vector<std::pair<bool, bool>> access;  // whether each argument is read, and written
};

struct Thread {
  const Operator *current = nullptr, *outermost = nullptr;  // the observed calls in progress
  int depth = 0;                                            // how many those are
  uint64_t calls = 0;                                       // outermost ones so far
  std::unordered_map<c10::OperatorName, const Operator*> operators;
  bool in_python = false;
  bool was_refused = false;  // and has not carried on since
};

thread_local Thread thread;
py::handle session;  // these two are guarded by the GIL, and never released
auto& operators = *new std::unordered_map<c10::OperatorName, Operator>;
std::atomic<uint64_t> ticks = 0;  // kernels so far
std::atomic<bool> follows_streams = false;

// Runs `work` with the GIL, out of sight of the program's modes, autocast and profiler.
template <class Work>
void in_python(Work work) {
  if (thread.in_python) return;
  thread.in_python = true;
  auto functions = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  auto restore = c10::make_scope_exit([&] {
    thread.in_python = false;
    at::impl::PythonTorchFunctionTLS::set_disabled_state(functions);
  });
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
  at::DisableRecordFunctionGuard unprofiled;
  graphs::Direct uncaptured;
  c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set.remove(c10::DispatchKey::ADInplaceOrView),
      c10::default_excluded_set | c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  py::gil_scoped_acquire gil;
  py::error_scope pending;
  try {
    work();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) return error.discard_as_unraisable("npu-emulator check");
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), error.type().ptr());  // as for Ctrl-C
  }
}

// Subclasses and transforms' wrappers make further calls on the tensors inside them.
bool is_wrapper(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set().has_any(c10::DispatchKeySet(
      {Python, Functionalize, FuncTorchBatched, FuncTorchGradWrapper, Batched}));
}

Block* block_in(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone() || !tensor.has_storage() || is_wrapper(tensor)) return nullptr;
  return tensor.is_nested() ? nullptr : block_of(tensor.storage().data_ptr());
}

struct Survey {
  bool uses_npu = false, has_wrapper = false, requires_grad = false, matters = false;
  std::optional<c10::Device> first_device;

  void add(c10::Device device) {
    if (device.is_privateuseone()) {
      uses_npu = true;
      bool exists = device.index() < device_count() && device_count() > 0;
      matters |= !exists || current_stream(resolve_device(device.index())).id() != 0;
    }
    matters |= first_device.value_or(device) != device;
    first_device = device;
  }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if ((has_wrapper |= is_wrapper(tensor))) {
      uses_npu |= tensor.is_privateuseone();
      return;
    }
    add(tensor.device());
    requires_grad |= tensor.requires_grad();
    if (auto* block = block_in(tensor)) {
      matters |= block->layout || block->notes.may_hold_garbage || tensor.dim() > 8 ||
                 tensor.is_complex() || tensor.scalar_type() == at::kDouble;
    }
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isDevice()) {
      add(value.toDevice());
    } else if (value.isList()) {
      for (const auto& item : value.toListRef()) add(item);
    }
  }
};

void note_use(const c10::IValue& value, const Operator& op, uint64_t tick, bool written) {
  each_tensor(value, [&](const at::Tensor& tensor) {
    auto* block = block_in(tensor);
    if (!block) return;
    int64_t size = tensor.itemsize(), count = tensor.numel();
    (written ? block->notes.last_write : block->notes.last_read) = {
        tick, tensor.storage_offset() * size,
        (tensor.is_non_overlapping_and_dense() ? count : std::min<int64_t>(count, 1)) * size,
        &op.name};
  });
}

// Tensors are shallow copies, so that the program's own get no Python object. Only dense ones show.
py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (!tensor.defined() || is_wrapper(tensor) || !tensor.has_storage() || tensor.is_nested() ||
        tensor.is_quantized() || tensor._is_zerotensor()) {
      return py::none();
    }
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return to_python(tensor.item());
    return py::cast(at::Tensor(tensor.variable_data()));
  }
  if (value.isCustomClass() && value.toObjectRef().name().ends_with("c10d.ProcessGroup")) {
    auto group = value.toCustomClass<c10d::ProcessGroup>();
    return py::make_tuple(group->getRank(), group->getSize());
  }
  if (value.isDevice()) return py::cast(value.toDevice());
  if (!value.isList()) return constant_to_python(value);
  py::list items;
  for (const auto& item : value.toListRef()) items.append(to_python(item));
  return items;
}

template <class Values>
py::list last_to_python(const Values& values, size_t count) {
  py::list items;
  for (size_t i = values.size() - std::min(count, values.size()); i < values.size(); ++i) {
    items.append(to_python(values[i]));
  }
  return items;
}

const Operator* operator_named(const c10::OperatorName& id) {
  auto& known = thread.operators[id];
  if (known) return known;
  in_python([&] {
    if (!operators.contains(id)) {
      py::object facts = session.attr("describe")(c10::toString(id));
      operators.emplace(id, Operator{id.name, Level(facts.attr("level").cast<int>()), facts.inc_ref(),
                                     facts.attr("always_matters").cast<bool>(),
                                     facts.attr("makes_values").cast<bool>(),
                                     facts.attr("access").cast<decltype(Operator::access)>()});
    }
    known = &operators.at(id);
  });
  return known;
}

struct Call final : at::ObserverContext {
  const Operator* outer = thread.current;
  int exceptions = std::uncaught_exceptions();
  uint64_t tick = 0;  // set if its uses are noted here
  py::handle state;   // owned; what `Session.before` returned
};

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& record) {
  if (thread.in_python || (thread.current && thread.current->level != Level::kComposite)) return {};
  Survey survey;
  for (const auto& input : record.inputs()) survey.add(input);
  if (!survey.uses_npu || graphs::postpones()) return {};  // a task is seen when it runs
  if (!thread.current && (survey.requires_grad || survey.has_wrapper) && at::GradMode::is_enabled()) {
    in_python([] { session.attr("note_forward_call")(); });
  }
  auto id = record.operator_name();  // an autograd.Function has none
  const auto* op = id && !survey.has_wrapper ? operator_named(*id) : nullptr;
  if (!op) return {};
  if (thread.was_refused && !thread.current) {
    in_python([] { thread.was_refused = !session.attr("carries_on")().cast<bool>(); });
  }
  auto call = std::make_unique<Call>();
  thread.current = op, ++thread.depth;
  if (!call->outer) thread.outermost = op, ++thread.calls;
  if (op->level == Level::kView || (op->level == Level::kComposite && call->outer)) return call;

  if (record.inputs().size() < op->access.size()) return call;
  auto inputs = record.inputs().slice(record.inputs().size() - op->access.size());
  if (survey.matters || op->always_matters || follows_streams) {
    in_python([&] {
      auto arguments = last_to_python(inputs, inputs.size());
      call->state = session.attr("before")(op->facts, arguments, !call->outer).release();
    });
  }
  if (op->level == Level::kKernel && !follows_streams) {
    call->tick = call->state ? ticks.load() : ++ticks;
    for (size_t i = 0; i < inputs.size(); ++i) {
      auto [read, written] = op->access[i];
      if (read || written) note_use(inputs[i], *op, call->tick, written);
    }
  }
  return call;
}

void after(const at::RecordFunction& record, at::ObserverContext* context) {
  auto* call = static_cast<Call*>(context);
  if (!call) return;
  const auto& op = *thread.current;
  bool failed = std::uncaught_exceptions() > call->exceptions;
  if (call->state || (failed && !call->outer)) {
    in_python([&] {
      auto state = py::reinterpret_steal<py::object>(call->state);
      if (!failed) session.attr("after")(state, last_to_python(record.outputs(), record.num_outputs()));
      if (failed && !call->outer) session.attr("failed")();
    });
  }
  if (call->tick && !failed && op.makes_values && !follows_streams) {
    for (const auto& output : record.outputs()) note_use(output, op, call->tick, true);
  }
  thread.current = call->outer, --thread.depth;
}

struct SessionListener final : Listener {
  void ordered(const char* action, void* event, c10::DeviceIndex device, c10::StreamId id) override {
    in_python([&] { session.attr("ordered")(action, uintptr_t(event), int(device), id); });
  }

  // A kernel fills what it allocates. `resize_` and `set_` are views, and fill nothing.
  void allocated(const at::DataPtr& data, size_t kept) override {
    auto* block = block_of(data);
    bool by_program = !thread.current || (thread.current->level == Level::kView && thread.depth == 1);
    if (!block || !block->nbytes || !by_program || !at::isRecordFunctionEnabled()) return;
    in_python([&] {
      EngineScope scope(block->device);
      auto bytes = engine.borrow(data.get(), {int64_t(block->nbytes)}, {1}, at::kByte, block->device);
      py::object line = session.attr("allocated")(bytes);
      if (line.is_none()) return;
      block->notes.fresh = {std::min(kept, block->nbytes), line.cast<int>()};
      block->notes.may_hold_garbage = true;
    });
  }

  void bypassed(const at::DataPtr& data) override {
    if (thread.in_python || (thread.current && thread.current->level == Level::kKernel)) return;
    if (auto* block = block_of(data)) block->notes.bypassed = true;
  }
};

void observe(py::object new_session) {
  static std::optional<at::CallbackHandle> callback;
  static auto* session_listener = new SessionListener;
  if (callback) at::removeCallback(*std::exchange(callback, std::nullopt));
  listener = nullptr;
  follows_streams = false;
  if (new_session.is_none()) return;
  session = new_session.release();
  listener = session_listener;
  callback = at::addGlobalCallback(at::RecordFunctionCallback(before, after)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace npu::observer

void npu::bind_observer(py::module_& m) {
  using namespace observer;
  m.def("observe", &observe);
  m.def("observed_call", [] {
    return std::pair(thread.calls, thread.current ? thread.outermost->name : std::string());
  });
  m.def("observer_is_calling", [] { return thread.in_python; });
  m.def("next_tick", [] { return ++ticks; });
  m.def("follow_streams", [] { follows_streams = true; });
  m.def("follow_garbage", [](const at::Tensor& tensor, bool follow) {
    if (auto* block = block_in(tensor)) {
      block->notes.may_hold_garbage = follow, block->notes.bypassed = false, block->notes.fresh = {};
    }
  });
  m.def("garbage_notes", [](const at::Tensor& tensor) -> py::object {
    auto* block = block_in(tensor);
    if (!block || !block->notes.may_hold_garbage) return py::none();
    return py::make_tuple(block->notes.bypassed, block->notes.fresh);
  });
  m.def("note_bypass", [](const at::Tensor& tensor) {
    if (block_in(tensor)) note_bypass(tensor.storage().data_ptr());
  });
  m.def("note_refusal", [] { thread.was_refused = true; });
  m.def("noted_uses", [](const at::Tensor& tensor) {
    py::list uses;
    auto* block = block_in(tensor);
    for (bool written : {false, true}) {
      auto use = !block ? Notes::Use{} : written ? block->notes.last_write : block->notes.last_read;
      if (use.op) uses.append(py::make_tuple(use.tick, written, *use.op, use.offset, use.nbytes));
    }
    return uses;
  });
  m.def("current_stream_id", [](int device) { return current_stream(resolve_device(device)).id(); });
}
