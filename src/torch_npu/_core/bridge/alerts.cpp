#include "bridge/alerts.h"

#include "bridge/compound.h"
#include "runtime/allocator.h"
#include "runtime/chip.h"
#include "runtime/launch_mode.h"

namespace npu {
namespace {

auto& alerts = *new std::unordered_map<std::string, Alert>;
auto& inspector = *new std::function<void(const c10::OperatorHandle&, at::ArrayRef<c10::IValue>)>;

}  // namespace

bool is_ordinary(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers(
      {Python, Functionalize, FuncTorchBatched, FuncTorchGradWrapper, Batched});
  return !tensor.key_set().has_any(kWrappers) && !is_compound(tensor) && !tensor.is_quantized() &&
         tensor.has_storage() && !tensor.is_meta();
}

bool names_dtype(const c10::Argument& argument) {
  auto type = argument.real_type();
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::ScalarTypeType;
}

void Alert::examine(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments) const {
  if (in_reused_kernel || (!triggers && dtypes.none() && elements == INT64_MAX)) return;
  int found = kAlways;
  bool matches = false, ordinary = true;
  auto first_dtype = at::ScalarType::Undefined;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& value = arguments[i];
    ordinary &= !value.isSymInt() && !value.isSymFloat() && !value.isSymIntList();
    if (value.isInt() && size_t(value.toInt()) < dtypes.size() && dtypes[value.toInt()]) {
      matches |= names_dtype(op.schema().arguments()[i]);
    }
    each_tensor(value, [&](const at::Tensor& tensor) {
      if (!(ordinary &= is_ordinary(tensor)) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      auto dtype = tensor.scalar_type();
      if (first_dtype == at::ScalarType::Undefined) first_dtype = dtype;
      matches |= dtypes[size_t(dtype)] || tensor.numel() >= elements;
      if (dtype != first_dtype) found |= kMixedDtypes;
      if (tensor.dim() > 8) found |= kHighRank;
      if (tensor.numel() == 0) found |= kEmpty;
      if (!tensor.is_contiguous()) found |= kStrided;
      if (on_npu(tensor) && layout_of(tensor.storage())) found |= kPrivateFormat;
    });
  }
  if ((triggers & kCapture || found & kPrivateFormat) && graphs::current_capture()) {
    found |= found & kPrivateFormat ? kCapture | kPrivateFormatInCapture : kCapture;
  }
  if (ordinary && (matches || found & triggers)) inspector(op, arguments);
}

bool Alert::makes_contiguous() const { return contiguous_results && !in_reused_kernel && !keeps_strides; }

void Alert::restride(Stack& stack, size_t first) const {
  if (!makes_contiguous()) return;
  for (size_t i = first; i < stack.size(); ++i) {
    map_tensors(stack[i], [](at::Tensor result) {
      return is_ordinary(result) && !result.is_contiguous() ? result.contiguous() : result;
    });
  }
}

Alert& alert_for(const std::string& overload) { return alerts[overload]; }

void clear_alerts() {
  ++rules_version;
  for (auto& [name, alert] : alerts) alert = {};
}

void set_inspector(std::function<void(const c10::OperatorHandle&, at::ArrayRef<c10::IValue>)> inspect) {
  inspector = std::move(inspect);
}

}  // namespace npu
