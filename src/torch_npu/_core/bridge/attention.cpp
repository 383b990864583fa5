#include "bridge/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "bridge/alerts.h"
#include "bridge/compound.h"
#include "bridge/launcher.h"
#include "runtime/chip.h"

namespace npu {
namespace {

// The choice reads no data, and must work for fake tensors too. It does read requires_grad.
at::Tensor without_data(const at::Tensor& model, c10::Device device) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, 0, at::DataPtr(nullptr, device)),
      keys_for(device.type(), c10::DispatchKey::Dense), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sym_sizes(), model.sym_strides());
  if (model.requires_grad()) tensor.set_requires_grad(true);
  return tensor;
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& given_mask, double dropout_p,
                         bool is_causal, std::optional<double> scale, bool enable_gqa) {
  if (query.is_nested() || key.is_nested() || value.is_nested()) {
    return int64_t(at::SDPBackend::math);
  }
  auto device = engine.device(std::max<c10::DeviceIndex>(query.device().index(), 0));
  std::optional<at::Tensor> mask;
  if (given_mask && given_mask->defined()) mask = without_data(*given_mask, device);
  return at::_ops::_fused_sdp_choice::redispatch(
      keys_for(device.type(), c10::DispatchKey::Dense), without_data(query, device),
      without_data(key, device), without_data(value, device), mask, dropout_p, is_causal, scale,
      enable_gqa);
}

thread_local struct {
  Words current, repeated;  // empty for a call that cannot be described
  bool enable_gqa = false;
} calls;

struct AttentionFront final : c10::OperatorKernel {
  explicit AttentionFront(c10::DispatchKey python_key) : python_key(python_key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    calls.current.assign({rules_version});
    bool is_described = !keys.has(c10::DispatchKey::Python) && std::ranges::all_of(arguments, [](const auto& value) {
      bool is_tensor = value.isTensor() && value.toTensor().defined();
      return (!is_tensor || is_ordinary(value.toTensor())) && describe(value, calls.current);
    });
    if (!is_described) calls.current.clear();
    if (!is_described || calls.current != calls.repeated) return op.callBoxedForDispatchKey(python_key, *stack);
    stack->back() = calls.enable_gqa;
    {
      auto restore = c10::make_scope_exit([outer = std::exchange(in_reused_kernel, true)] { in_reused_kernel = outer; });
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    }
    stack->back() = stack->back().toTensor().contiguous();
  }

  c10::DispatchKey python_key;
};

}  // namespace

void front_attention(c10::DispatchKey key, c10::DispatchKey python_key) {
  register_boxed(find_operator("aten::scaled_dot_product_attention"), key, std::make_unique<AttentionFront>(python_key));
}

void repeat_attention(bool enable_gqa) {
  calls.repeated = calls.current;
  calls.enable_gqa = enable_gqa;
}

void install_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                     __FILE__, __LINE__);
  library->impl("_fused_sdp_choice", TORCH_FN(choose_attention));
}

}  // namespace npu
