// Small helpers over PyTorch's dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace npu {

using torch::jit::Stack;

// Takes "namespace::name" or "namespace::name.overload".
inline c10::OperatorHandle find_operator(const std::string& full_name) {
  size_t dot = std::min(full_name.find('.'), full_name.size());
  auto name = full_name.substr(0, dot);
  auto overload = full_name.substr(std::min(dot + 1, full_name.size()));
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
}

// For the life of the process.
template <class Functor>
void register_boxed(const c10::OperatorHandle& op, c10::DispatchKey key,
                    std::unique_ptr<Functor> functor) {
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(functor)),
      std::nullopt, nullptr, "registered by torch_npu"));
}

inline c10::IValue* arguments_of(const c10::OperatorHandle& op, Stack& stack) {
  return stack.data() + stack.size() - op.schema().arguments().size();
}

inline bool is_tensor_list(const c10::IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

// Calls `visit` on a tensor, or on each one in a list.
template <class Visit>
void each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (is_tensor_list(value)) {
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
  }
}

// Replaces a tensor, or each one in a list. The caller may hold the list too, so it is copied.
template <class Convert>
void map_tensors(c10::IValue& value, Convert&& convert) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = convert(std::move(value).toTensor());
  } else if (is_tensor_list(value)) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (auto item : value.toListRef()) {
      map_tensors(item, convert);
      list.push_back(std::move(item));
    }
    value = std::move(list);
  }
}

}  // namespace npu
