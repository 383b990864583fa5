#include "bridge/factories.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/graph_task.h>

#include "bridge/alerts.h"
#include "bridge/aliases.h"
#include "bridge/hollow.h"
#include "bridge/recorder.h"
#include "bridge/skipping.h"
#include "runtime/guard.h"
#include "runtime/pool.h"
#include "runtime/versions.h"
#include "runtime/chip.h"
#include "runtime/watch.h"

namespace npu {
namespace {

using at::IntArrayRef;
using at::MemoryFormat;
using at::Tensor;
using std::optional;

// Set inside operators that call empty_like, but whose results have the default format on the chip.
thread_local bool drops_format = false;

template <class Work>
auto while_set(bool& flag, Work work) {
  auto restore = c10::make_scope_exit([&flag, outer = std::exchange(flag, true)] { flag = outer; });
  return work();
}

struct ReusedKernel final : c10::OperatorKernel {
  ReusedKernel(c10::DispatchKey source, const Alert& alert) : source(source), alert(alert) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    c10::OptionalDeviceGuard guard;  // a sparse tensor takes the current device when it is made
    for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
      if (argument.isDevice() && argument.toDevice().is_privateuseone()) {
        guard.reset_device(argument.toDevice());
      } else if (argument.isTensor() && on_npu(argument.toTensor())) {
        guard.reset_device(argument.toTensor().device());
      }
    }
    size_t count = op.schema().arguments().size(), first = stack->size() - count;
    alert.examine(op, torch::jit::last(*stack, count));
    while_set(in_reused_kernel, [&] { op.callBoxedForDispatchKey(source, *stack); });
    alert.restride(*stack, first);
  }
  c10::DispatchKey source;
  const Alert& alert;
};

Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, IntArrayRef sizes, IntArrayRef strides,
                 c10::DispatchKeySet flags = {}) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), flags.add(c10::DispatchKey::PrivateUse1),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

bool is_refused(optional<MemoryFormat> format) {
  return chip.ignores_channels_last &&
         (format == MemoryFormat::ChannelsLast || format == MemoryFormat::ChannelsLast3d) &&
         user_is_asking();
}

// PyTorch's own composites pass on a tensor's suggested memory format. The chip runs other code
// there, so only a format that the tensor does not have already counts as a request.
optional<MemoryFormat> requested(const Tensor& self, optional<MemoryFormat> format,
                                 const char* refusal) {
  if (!is_refused(format)) return format;
  if (self.suggest_memory_format() == format) return MemoryFormat::Preserve;
  chip.judge(Rule::kMemoryFormat, refusal);
  return format;
}

constexpr auto kOnlyContiguous =
    "Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor";

bool fills_new_memory() {
  auto& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  auto tensor = empty_strided_on(resolve_device(device ? device->index() : -1), sizes, strides,
                                 c10::dtype_or_default(dtype));
  if (fills_new_memory() && !makes_zeros) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pinned, optional<MemoryFormat> format) {
  if (is_refused(format)) chip.judge(Rule::kMemoryFormat, kOnlyContiguous);
  auto tensor = empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pinned);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor zero_tensor(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                   optional<at::Device> device, optional<bool>) {
  auto type = c10::dtype_or_default(dtype);
  at::DataPtr nothing(nullptr, {kNPU, resolve_device(device ? device->index() : -1)});
  auto nbytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(type));
  return tensor_on(c10::Storage({}, nbytes, std::move(nothing)), type, sizes,
                   c10::contiguous_strides(sizes), c10::DispatchKeySet(c10::DispatchKey::ZeroTensor));
}

Tensor empty_like(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                  optional<at::Device> device, optional<bool> pinned, optional<MemoryFormat> format) {
  if (device && !device->is_privateuseone()) {
    return at::native::empty_like(self, dtype, layout, device, pinned, format);
  }
  format = requested(self, format, kOnlyContiguous);
  if (on_npu(self) && !drops_format && layout.value_or(at::kStrided) == at::kStrided) {
    auto blocked = layout_of(self.storage());
    auto type = dtype.value_or(self.scalar_type());
    if (blocked && self.sizes() == IntArrayRef(blocked->sizes) &&
        c10::elementSize(type) == size_t(blocked->itemsize)) {
      return empty_with_layout(blocked, type, resolve_device(device.value_or(self.device()).index()));
    }
  }
  return at::native::empty_like(self, dtype, layout, device, pinned, format);
}

// PyTorch's own kernel: an empty tensor, and then a fill.
void make_filled(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  auto value = schema.argumentIndexWithName("fill_value");
  bool zeros = value ? hollow::is_zero(torch::jit::peek(*stack, *value, schema.arguments().size()))
                     : schema.name().find("zeros") != std::string::npos;
  auto restore = c10::make_scope_exit([outer = std::exchange(makes_zeros, zeros)] { makes_zeros = outer; });
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

void fill_like(const c10::OperatorHandle& op, Stack* stack) {
  while_set(drops_format, [&] { make_filled(op, stack); });
}

Tensor clone(const Tensor& self, optional<MemoryFormat> format) {
  format = requested(self, format, "NPU contiguous operator only supported contiguous memory format.");
  auto blocked = layout_of(self.storage());
  if (blocked && blocked->survives_clone && blocked->is_whole(self) &&
      format != MemoryFormat::ChannelsLast && format != MemoryFormat::ChannelsLast3d) {
    return empty_with_layout(blocked, self.scalar_type(), self.device().index()).copy_(self);
  }
  return while_set(drops_format, [&] { return at::native::clone(self, format); });
}

Tensor lazy_clone(const Tensor& self) { return self.clone(); }

Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<at::Device> device, optional<bool> pinned, bool non_blocking,
               optional<MemoryFormat> format) {
  if (chip.double_gives_float && dtype == at::kDouble && self.scalar_type() != at::kDouble &&
      !layout && !device && user_is_asking()) {
    chip.judge(Rule::kDoubleCast, "");
    dtype = at::kFloat;
  }
  format = requested(self, format, "Only contiguous_format or preserve_format is supported.");
  if (device && device->is_cpu()) require_host_memory(self.numel() * c10::elementSize(dtype.value_or(self.scalar_type())));
  return at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
}

void grow_to(const Tensor& self, size_t nbytes) {
  if (nbytes > self.storage().nbytes()) resize_storage(self.storage(), nbytes);
}

const Tensor& resize_(const Tensor& self, IntArrayRef sizes, optional<MemoryFormat> format) {
  TORCH_CHECK(format != MemoryFormat::Preserve, "Unsupported memory format Preserve");
  at::detail::check_size_nonnegative(sizes);
  make_dense(self.storage());
  if (self.sizes() != sizes) {
    auto nbytes = at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(),
                                                             self.storage_offset());
    auto kept = self.storage().nbytes();
    if (c10::multiply_integers(sizes) > 0) grow_to(self, nbytes);
    if (fills_new_memory()) at::native::fill_resize_deterministic_(self, kept);
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    if (auto* block = block_of(self.storage().data_ptr())) block->label(sizes);
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef given_strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, given_strides);
  auto strides = given_strides.data() ? at::DimVector(given_strides) : c10::contiguous_strides(sizes);
  at::detail::check_size_nonnegative(sizes);
  bool unchanged = self.sizes() == sizes && self.strides() == IntArrayRef(strides);
  if (!unchanged && c10::multiply_integers(sizes) > 0) {
    grow_to(self, at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset));
  }
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_storage(self, new_storage(0, self.device().index()), 0, {0}, {1});
}

// Composites give their own temporaries the final shape with this, so the storage takes it too.
Tensor unsafe_view(const Tensor& self, IntArrayRef sizes) {
  auto view = at::native::view(self, sizes);
  auto* block = block_of(self.storage().data_ptr());
  if (block && !block->layout && view.nbytes() == block->nbytes) block->label(view.sizes());
  return view;
}

void record_stream(Tensor& self, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kNPU, "Expected an npu stream, but got ", stream);
  versions::getDeviceAllocator(kNPU)->recordStream(self.storage().data_ptr(), stream);
}

// Lets `cpu_parameter.data = npu_tensor` work, and the reverse.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  auto plain = [](const Tensor& tensor) {
    return !tensor.is_nested() && !tensor.is_quantized() && (on_npu(tensor) || tensor.is_cpu());
  };
  return (plain(self) && plain(from) && self.layout() == from.layout()) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

bool user_is_asking() {
  return !in_reused_kernel && torch::autograd::get_current_graph_task_id() < 0;
}

Tensor empty_strided_on(c10::DeviceIndex device, IntArrayRef sizes, IntArrayRef strides,
                        at::ScalarType dtype) {
  chip.check_dtype(dtype);
  at::detail::check_size_nonnegative(sizes);
  auto storage = new_storage(
      at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype)), device);
  block_of(storage.data_ptr())->label(sizes);
  block_of(storage.data_ptr())->dtype = dtype;
  return tensor_on(std::move(storage), dtype, sizes, strides);
}

Tensor empty_with_layout(std::shared_ptr<const Layout> layout, at::ScalarType dtype,
                         c10::DeviceIndex device, Lanes lanes) {
  chip.check_dtype(dtype);
  auto tensor = tensor_on(new_storage(layout, device, lanes), dtype, layout->sizes,
                          c10::contiguous_strides(layout->sizes));
  block_of(tensor.storage().data_ptr())->dtype = dtype;
  if (layout->physical_numel != layout->numel()) graphs::zero_at_replay(tensor);
  return tensor;
}

void reuse_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, c10::DispatchKey source) {
  register_boxed(op, key, std::make_unique<ReusedKernel>(source, alert_for(c10::toString(op.operator_name()))));
}

void install_factories() {
  auto library = [](c10::DispatchKey key) -> torch::Library& {
    return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  auto& m = library(c10::DispatchKey::PrivateUse1);
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("empty_like", TORCH_FN(empty_like));
  m.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  for (auto* name : {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fill_like>());
  }
  for (auto* name : {"zeros", "new_zeros", "full", "new_full"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&make_filled>());
  }

  m.impl("clone", TORCH_FN(clone));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("_to_copy", TORCH_FN(to_copy));

  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("record_stream", TORCH_FN(record_stream));

  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_unsafe_view", TORCH_FN(unsafe_view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));

  // Under our own keys, so that PyTorch's kernel is not overridden and does not warn.
  for (auto* keyed : {&m, &library(c10::DispatchKey::AutogradPrivateUse1)}) {
    keyed->impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  }
}

}  // namespace npu
