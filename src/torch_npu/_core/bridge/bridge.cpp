#include "bridge/bridge.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/CPUFallback.h>

#include "bridge/aliases.h"
#include "bridge/compound.h"
#include "bridge/hollow.h"
#include "bridge/precision.h"
#include "bridge/recorder.h"
#include "bridge/skipping.h"
#include "runtime/generator.h"
#include "runtime/guard.h"
#include "runtime/host.h"
#include "runtime/pool.h"
#include "runtime/chip.h"
#include "runtime/versions.h"
#include "runtime/watch.h"

namespace npu {
namespace {

// One call of an operator.
class Crossing {
 public:
  Crossing(const c10::OperatorHandle& op, const Route& route, Stack& stack)
      : op_(op), route_(route), stack_(stack), count_(op.schema().arguments().size()),
        base_(stack.size() - count_), device_(find_device()), aliases_(device_) {}

  void run(c10::DispatchKeySet keys) {
    if (mixes_devices_) return op_.callBoxedForDispatchKey(*route_.mixed_devices, stack_);
    if (route_.absent_on_chip || route_.falls_back) notice_rules();
    if (route_.alert) route_.alert->examine(op_, arguments());
    if (watch.applies()) graphs::watch_launch(op_, arguments(), device_, route_.falls_back);
    if (!graphs::defers(device_) || !defer(keys)) compute(keys);
  }

 private:
  void compute(c10::DispatchKeySet keys) {
    if (C10_UNLIKELY(hollow_blocks.load(std::memory_order_relaxed)) && !route_.makes_new_results) {
      if (zeroed_hollow()) return stack_.resize(base_ + 1);
      if (!dry::is_on) guard_hollow_writes();
    }
    EngineScope scope(device_);
    C10_UNLIKELY(dry::is_on) ? dry::run(op_, route_, device_, stack_, [&] { run_kernel(keys); }) : run_kernel(keys);
    if (private_input_.defined() && inherits_format()) {
      map_results([&](at::Tensor result) {
        if (is_compound(result) || result.is_quantized()) return result;
        if (ran_on_blocks_ && layout_of(result.storage())) return result;
        return chip.inherit_format(result, private_input_);
      });
    }
  }

  void run_kernel(c10::DispatchKeySet keys) {
    if (run_our_kernel()) return;
    if (route_.python_on_npu) return op_.redispatchBoxed(c10::DispatchKeySet(kPythonKernelKey), &stack_);
    open();
    try {
      run_engine_kernel(keys);
    } catch (...) {
      aliases_.close();  // an out= tensor may have grown already
      throw;
    }
    restride();
    close();
  }

  bool zeroed_hollow() {
    const auto& name = op_.operator_name().name;
    bool zeroes = name == "aten::zero_" || (name == "aten::fill_" && hollow::is_zero(argument(1)));
    return zeroes && hollow::holds(argument(0).toTensor()) && hollow::zero(argument(0).toTensor());
  }

  // An operator that writes only in places brings the values with it, or their indices.
  void guard_hollow_writes() {
    const auto& name = op_.operator_name().name;
    auto mentions = [&](const char* word) { return name.find(word) != name.npos; };
    bool scatters = !name.starts_with("aten::") || std::ranges::any_of(std::array{"index", "scatter", "put", "masked"}, mentions);
    size_t brought = 0;
    for (size_t i = 0; scatters && i < count_; ++i) {
      each_tensor(argument(i), [&](const at::Tensor& tensor) {
        if (!route_.written[i] && tensor.has_storage() && !hollow::holds(tensor)) {
          brought = std::max(brought, std::min<size_t>(tensor.numel() * tensor.itemsize(), tensor.storage().nbytes()));
        }
      });
    }
    for (size_t i = 0; i < count_; ++i) {
      each_tensor(argument(i), [&](const at::Tensor& tensor) {
        if (!route_.written[i] || !hollow::holds(tensor)) return;
        scatters ? hollow::guard_scatter(tensor, brought + kPage) : hollow::guard_write(tensor);
      });
    }
  }

  bool defer(c10::DispatchKeySet keys) {
    const auto& name = op_.operator_name().name;
    if (route_.falls_back && !in_reused_kernel && graphs::current_capture()) {
      chip.judge(Rule::kFallbackInCapture, name);
    }
    auto run = [op = op_, route = route_, keys](Stack& stack) { Crossing(op, route, stack).compute(keys); };
    return graphs::defer({.name = name, .op = op_, .run = std::move(run), .written = route_.written,
                          .device = device_, .is_repeatable = name.starts_with("aten::"),
                          .reads_requires_grad = route_.reads_requires_grad},
                         stack_, count_);
  }

  c10::IValue& argument(size_t i) { return stack_[base_ + i]; }
  at::ArrayRef<c10::IValue> arguments() const { return at::ArrayRef(stack_).slice(base_, count_); }

  bool inherits_format() const {
    return chip.allow_internal_format && route_.inherits_format && route_.makes_new_results;
  }

  void notice_rules() {
    const auto& name = op_.operator_name();
    if (route_.absent_on_chip) chip.judge(Rule::kNoSparseKernel, c10::toString(name));
    if (in_reused_kernel) return;
    if (route_.falls_back) chip.judge(Rule::kFallback, c10::toString(name));
  }

  void restride() {
    if (!route_.alert) return;
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    route_.alert->restride(stack_, base_);
  }

  template <class Convert>
  void map_results(Convert convert) {
    for (size_t i = base_; i < stack_.size(); ++i) map_tensors(stack_[i], convert);
  }

  // The CPU's kernels would accept any mixture, so nothing but this refuses one.
  c10::DeviceIndex find_device() {
    std::optional<c10::Device> device, stray;
    size_t stray_position = 0;
    for (size_t i = 0; i < count_; ++i) {
      each_tensor(argument(i), [&](const at::Tensor& tensor) {
        auto here = tensor.device();
        auto dtype = tensor.scalar_type();
        has_half_ |= dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kComplexHalf;
        if (here.is_privateuseone() && (!device || *device == here)) {
          device = here;
          if (!private_input_.defined() && tensor.has_storage() && layout_of(tensor.storage())) {
            private_input_ = tensor;
          }
        } else if (!stray && !(here.is_cpu() && may_stay_on_host(tensor, i))) {
          stray = here;
          stray_position = i;
        }
      });
    }
    mixes_devices_ = device && stray;
    if (mixes_devices_ && !route_.mixed_devices) {
      chip.judge(Rule::kMixedDevices,
                 c10::str("found at least two devices, ", *device, " and ", *stray,
                          "! (when checking argument '", op_.schema().arguments()[stray_position].name(),
                          "' of ", op_.operator_name(), ")"));
    }
    if (device) return device->index();
    if (route_.device_argument >= 0 && argument(route_.device_argument).isDevice()) {
      return resolve_device(argument(route_.device_argument).toDevice().index());
    }
    return resolve_device(-1);
  }

  bool may_stay_on_host(const at::Tensor& tensor, size_t position) const {
    if (route_.host_arguments[position]) return true;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return true;
    return route_.host_scalars[position] && tensor.dim() == 0 && !route_.written[position];
  }

  // Blocked arguments come last, since one tensor may be given twice.
  void open() {
    const bool defers = route_.blocked_arguments.any() && engine.is_cpu();
    for (size_t i = 0; i < count_; ++i) {
      if (!defers || !route_.blocked_arguments[i]) open(i, route_.written[i] ? Aliases::kWrite : Aliases::kRead);
    }
    for (size_t i = 0; defers && i < count_; ++i) {
      if (route_.blocked_arguments[i]) open(i, Aliases::kReadLater);
    }
  }

  void open(size_t position, Aliases::Access access) {
    map_tensors(argument(position), [&](at::Tensor real) {
      bool requires_grad = route_.reads_requires_grad && real.requires_grad();
      auto alias = aliases_.open(std::move(real), access);
      if (requires_grad) alias.set_requires_grad(true);
      return alias;
    });
  }

  void close() {
    aliases_.close();
    if (leaves_npu_) return;
    map_results([&](at::Tensor result) { return aliases_.adopt(std::move(result)); });
  }

  bool run_our_kernel() {
    if (!route_.launcher || !is_worth_planning() || kernels_suspended()) return false;
    auto plan = plan_on_blocks();
    ran_on_blocks_ = bool(plan);
    if (!plan && route_.python_on_npu && private_input_.defined()) return false;
    const bool wants_contiguous = route_.alert && route_.alert->makes_contiguous();
    if (!plan) plan = route_.launcher->plan(planned_arguments(), device_, nullptr, wants_contiguous);
    if (!plan) return false;
    const bool unpacks = private_input_.defined() && !ran_on_blocks_;
    for (size_t i = 0; i < count_; ++i) {
      each_tensor(argument(i), [&](const at::Tensor& tensor) {
        check_fits_storage(tensor);
        if (route_.written[i]) check_writable(tensor);
      });
    }
    if (unpacks) open();
    c10::SmallVector<at::Tensor, 2> results;
    try {
      results = route_.launcher->run(*plan, planned_arguments(), device_);
    } catch (const Declined&) {
      return false;  // to open an alias again does nothing
    }
    stack_.resize(base_);
    for (auto& result : results) stack_.emplace_back(std::move(result));
    if (unpacks) close();
    restride();
    return true;
  }

  // The tensors of a list in the first place are spread out.
  at::ArrayRef<c10::IValue> planned_arguments() {
    if (!is_tensor_list(argument(0))) return arguments();
    spread_.assign(argument(0).toListRef().begin(), argument(0).toListRef().end());
    spread_.insert(spread_.end(), arguments().begin() + 1, arguments().end());
    return spread_;
  }

  bool is_worth_planning() const {
    return !route_.smallest_planned || std::ranges::any_of(arguments(), [&](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().numel() >= route_.smallest_planned;
    });
  }

  std::shared_ptr<const Plan> plan_on_blocks() const {
    if (!private_input_.defined() || !engine.is_cpu()) return nullptr;
    auto blocking = Blocking::of(arguments(), inherits_format());
    return blocking ? route_.launcher->plan(arguments(), device_, &*blocking) : nullptr;
  }

  void check_writable(const at::Tensor& output) const {
    output.storage().mutable_data();  // ends any copy-on-write sharing
    at::assert_no_internal_overlap(output);
    for (const auto& other : arguments()) {
      each_tensor(other, [&](const auto& input) { at::assert_no_partial_overlap(output, input); });
    }
  }

  void run_engine_kernel(c10::DispatchKeySet npu_keys) {
    if (route_.device_argument >= 0) {
      auto& device = argument(route_.device_argument);
      leaves_npu_ = device.isDevice() && !device.toDevice().is_privateuseone();
      if (device.isDevice() && !leaves_npu_) device = engine.device(device_);
    }
    std::optional<BorrowedGenerator> borrowed;
    if (route_.generator_argument >= 0) {
      auto& generator = argument(route_.generator_argument);
      generator = derive_generator(generator.toOptional<at::Generator>(), device_);
    } else if (route_.draws_from_default_generator && !engine.is_cpu()) {
      borrowed.emplace(device_);
    }
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::DispatchKeySet python(kPythonKernelKey), keys = engine.keys(npu_keys);
    if (route_.python_kernel) return run_at_best_precision(python);
    if (!route_.python_retry) return run_at_best_precision(keys);
    attempt([&] { run_at_best_precision(keys); }, is_refusal,
            [&] { op_.redispatchBoxed(python, &stack_); });
  }

  void run_at_best_precision(c10::DispatchKeySet keys) {
    if (route_.cpu_only) return at::native::cpu_fallback(op_, &stack_);
    auto half = has_half_ ? shared_half_type(route_, arguments()) : at::ScalarType::Undefined;
    auto as_given = [&] { op_.redispatchBoxed(keys, &stack_); };
    auto in_float32 = [&] { call_in_float32(op_, keys, stack_, route_, half); };
    if (half == at::ScalarType::Undefined) return as_given();
    if (prefers_float32(route_, half, arguments())) {
      if (!route_.for_parts || !uses_small_part(arguments())) return in_float32();
      return op_.callBoxedForDispatchKey(*route_.for_parts, stack_);
    }
    attempt(as_given, versions::may_be_missing_dtype, in_float32);
  }

  static bool is_refusal(const c10::Error& error) {
    return !dynamic_cast<const c10::OutOfMemoryError*>(&error);
  }

  // Runs `second` on the same arguments if `first` fails for a reason that `may_retry` accepts.
  template <class First, class MayRetry, class Second>
  void attempt(First first, MayRetry may_retry, Second second) {
    c10::SmallVector<c10::IValue, 8> saved(arguments().begin(), arguments().end());
    try {
      return first();
    } catch (const c10::Error& error) {
      if (!may_retry(error)) throw;
    }
    stack_.resize(base_);
    stack_.insert(stack_.end(), saved.begin(), saved.end());
    second();
  }

  const c10::OperatorHandle& op_;
  const Route& route_;
  Stack& stack_;
  const size_t count_, base_;
  at::Tensor private_input_;    // the first, if any; find_device sets it
  bool mixes_devices_ = false;  // likewise
  bool has_half_ = false;       // likewise
  bool leaves_npu_ = false;     // the call asks for a result on another device
  bool ran_on_blocks_ = false;  // our kernel took private arguments as they lie
  const c10::DeviceIndex device_;
  Aliases aliases_;
  c10::SmallVector<c10::IValue, 4> spread_;
};

struct BridgeKernel final : c10::OperatorKernel {
  explicit BridgeKernel(Route route) : route(std::move(route)) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Crossing(op, route, *stack).run(keys);
  }
  Route route;
};

// For operators that other libraries define, and for those that the engine lacks.
void bridge_fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Route route(op);
  route.host_scalars.set();
  route.falls_back = op.operator_name().getNamespace() != "aten" &&
                     keys.highestPriorityTypeId() == c10::DispatchKey::PrivateUse1;
  if (!op.hasComputedKernelForDispatchKey(engine.keys(keys).highestPriorityTypeId())) {
    auto key = keys.highestPriorityTypeId();
    route.cpu_only = key == c10::DispatchKey::PrivateUse1 &&
                     op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
    TORCH_CHECK_NOT_IMPLEMENTED(route.cpu_only, "Could not run '", op.operator_name(),
                                "' on npu: it has no kernel for the dispatch key ", key, ".");
  }
  Crossing(op, route, *stack).run(keys);
}

}  // namespace

Route::Route(const c10::OperatorHandle& op) {
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto* alias = arguments[i].alias_info();
    written[i] = alias && alias->isWrite();
    if (arguments[i].name() == "alpha") alpha_argument = i;
    auto type = arguments[i].real_type();
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (type->kind() == c10::TypeKind::DeviceObjType) device_argument = i;
    if (type->kind() == c10::TypeKind::ScalarTypeType) dtype_argument = i;
    if (type->kind() == c10::TypeKind::GeneratorType) generator_argument = i;
  }
  makes_new_results = written.none();
  if (op.hasTag(at::Tag::pointwise)) host_scalars.set();
  draws_from_default_generator = op.hasTag(at::Tag::nondeterministic_seeded);
}

void install_bridge_fallback() {
  for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::QuantizedPrivateUse1}) {
    auto* library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&bridge_fallback>());
  }
}

void register_bridge(const c10::OperatorHandle& op, c10::DispatchKey key, Route route) {
  if (key == c10::DispatchKey::PrivateUse1) route.alert = &alert_for(c10::toString(op.operator_name()));
  register_boxed(op, key, std::make_unique<BridgeKernel>(std::move(route)));
}

}  // namespace npu
