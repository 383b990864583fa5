// Tensors that are made of other tensors: sparse ones, nested ones, and per-channel quantisers.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/engine.h"

namespace npu {

using ConvertPart = c10::function_ref<at::Tensor(const at::Tensor&)>;

// The dispatch keys of one kind of tensor, on npu, on the engine or on the host.
c10::DispatchKeySet keys_for(c10::DeviceType type, c10::DispatchKey functionality);

// Whether the tensor is sparse or nested, so that its values lie in its parts.
inline bool is_compound(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set().has_any(c10::DispatchKeySet{Sparse, SparseCsr, NestedTensor});
}
// A compound tensor like `model` on another device, made of its converted parts.
at::Tensor compound_twin(const at::Tensor& model, c10::Device device, ConvertPart convert);
// Gives `to` the shape and the converted parts of `from`.
void copy_parts(const at::Tensor& to, const at::Tensor& from, ConvertPart convert);
// Does nothing unless the tensors are quantised.
void copy_quantizer(const at::Tensor& to, const at::Tensor& from, ConvertPart convert);

}  // namespace npu
