#include "bridge/autocast.h"

#include <ATen/autocast_mode.h>

#include "bridge/bridge.h"

namespace npu {
namespace {

constexpr auto kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;

struct AutocastKernel final : c10::OperatorKernel {
  AutocastKernel(CastPolicy policy, int dtype_argument)
      : policy(policy), dtype_argument(dtype_argument) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocastKey);
    auto *first = arguments_of(op, *stack), *end = stack->data() + stack->size();
    if (policy == CastPolicy::kFloat32Dtype) {
      if (first[dtype_argument].isNone() && at::autocast::is_eligible(first->toTensor(), kNPU)) {
        first[dtype_argument] = at::kFloat;
      }
      return op.callBoxed(stack);
    }
    auto dtype = policy == CastPolicy::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(kNPU);
    for (auto* argument = first; policy == CastPolicy::kPromote && argument != end; ++argument) {
      each_tensor(*argument, [&](const at::Tensor& tensor) {
        dtype = at::autocast::prioritize(dtype, tensor, kNPU);
      });
    }
    for (auto* argument = first; argument != end; ++argument) {
      map_tensors(*argument, [&](at::Tensor tensor) {
        return at::autocast::cached_cast(dtype, tensor, kNPU);
      });
    }
    op.callBoxed(stack);
  }

  CastPolicy policy;
  int dtype_argument;
};

}  // namespace

void install_autocast_fallthrough() {
  auto* library = new torch::Library(torch::Library::IMPL, "_", kAutocastKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFallthrough());
}

void register_autocast(const c10::OperatorHandle& op, CastPolicy policy) {
  register_boxed(op, kAutocastKey, std::make_unique<AutocastKernel>(policy, Route(op).dtype_argument));
}

}  // namespace npu
