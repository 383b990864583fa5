#include "bridge/precision.h"

#include <ATen/native/Resize.h>

#include "bridge/compound.h"

namespace npu {
namespace {

// Below these, widening the whole costs less than picking a part out.
constexpr int64_t kSmallestWhole = 1 << 16, kPartsInWhole = 16;

bool is_half(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

at::ScalarType widened(at::ScalarType dtype) {
  return is_half(dtype) ? at::kFloat : dtype == at::kComplexHalf ? at::kComplexFloat : dtype;
}

at::ScalarType narrowed(at::ScalarType dtype, at::ScalarType half) {
  if (dtype == at::kComplexFloat && half == at::kHalf) return at::kComplexHalf;
  return dtype == at::kFloat ? half : dtype;
}

bool holds(at::ScalarType half, const at::Scalar& scalar) {
  if (scalar.isComplex()) return true;  // nothing to gain
  auto number = float(scalar.toDouble());
  return number == (half == at::kHalf ? float(at::Half(number)) : float(at::BFloat16(number)));
}

// Whether an argument is a Python number that `half` cannot hold, or an alpha other than one.
bool is_inexact_scalar(const c10::IValue& argument, at::ScalarType half, bool is_alpha) {
  if (argument.isScalar()) {
    return is_alpha ? !argument.toScalar().equal(1) : !holds(half, argument.toScalar());
  }
  return argument.isTensor() && argument.toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
         !holds(half, argument.toTensor().item());
}

}  // namespace

at::ScalarType shared_half_type(const Route& route, at::ArrayRef<c10::IValue> arguments) {
  auto shared = at::ScalarType::Undefined;
  bool mixed = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (route.float32_arguments[i]) continue;
    each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      auto dtype = c10::toRealValueType(tensor.scalar_type());
      if (!c10::isFloatingType(dtype) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      mixed |= shared != at::ScalarType::Undefined && shared != dtype;
      shared = dtype;
    });
  }
  return !mixed && is_half(shared) ? shared : at::ScalarType::Undefined;
}

bool prefers_float32(const Route& route, at::ScalarType half, at::ArrayRef<c10::IValue> arguments) {
  if (!(half == at::kHalf ? route.widens_float16 : route.widens_bfloat16)) return false;
  if (route.flag_argument >= 0) return arguments[route.flag_argument].toBool();
  if (route.widens_for_scalars) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (is_inexact_scalar(arguments[i], half, int(i) == route.alpha_argument)) return true;
    }
    return false;
  }
  if (route.rows_argument < 0) return true;
  // The CPU has a fast kernel for a row or two times a transposed matrix, as in a decoder's
  // linear layers. Converting that matrix would cost more than the product.
  const auto& left = arguments[route.rows_argument].toTensor();
  const auto& right = arguments[route.rows_argument + 1].toTensor();
  if (is_compound(left) || is_compound(right)) return true;
  return !(left.dim() == 2 && right.dim() == 2 && left.size(0) <= 2 && left.stride(1) == 1 &&
           right.stride(0) == 1);
}

bool uses_small_part(at::ArrayRef<c10::IValue> arguments) {
  int64_t whole = arguments[0].toTensor().numel(), rest = 0;
  for (const auto& argument : arguments.slice(1)) {
    each_tensor(argument, [&](const at::Tensor& tensor) { rest = std::max(rest, tensor.numel()); });
  }
  return whole >= kSmallestWhole && whole >= kPartsInWhole * rest;
}

void call_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack,
                     const Route& route, at::ScalarType half) {
  struct Pair {
    at::Tensor narrow, wide;
    bool written;
  };
  c10::SmallVector<Pair, 4> pairs;
  bool dtype_was_chosen = false;
  const auto& schema = op.schema();
  auto* arguments = arguments_of(op, stack);
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    if (int(i) == route.dtype_argument && !arguments[i].isNone()) {
      auto dtype = arguments[i].toScalarType();
      dtype_was_chosen = widened(dtype) == dtype;
      half = dtype_was_chosen ? half : c10::toRealValueType(dtype);
      arguments[i] = widened(dtype);
    }
    map_tensors(arguments[i], [&](at::Tensor narrow) {
      auto wide = narrow.to(widened(narrow.scalar_type()));
      pairs.push_back({std::move(narrow), wide, route.written[i]});
      return wide;
    });
  }

  op.redispatchBoxed(keys, &stack);

  for (const auto& [narrow, wide, written] : pairs) {
    if (!written || narrow.is_same(wide)) continue;
    if (!is_compound(narrow)) at::native::resize_output(narrow, wide.sizes());
    narrow.copy_(wide);
  }
  auto* results = stack.data() + stack.size() - schema.returns().size();
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    map_tensors(results[i], [&](at::Tensor wide) {
      for (const auto& pair : pairs) {
        if (pair.wide.is_same(wide)) return pair.narrow;
      }
      if (dtype_was_chosen || route.float32_results[i]) return wide;
      return wide.to(narrowed(wide.scalar_type(), half));
    });
  }
}

}  // namespace npu
