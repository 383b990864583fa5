#include "bridge/copies.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "bridge/alerts.h"
#include "bridge/aliases.h"
#include "bridge/factories.h"
#include "bridge/hollow.h"
#include "bridge/recorder.h"
#include "bridge/skipping.h"
#include "runtime/chip.h"
#include "runtime/guard.h"
#include "runtime/pool.h"
#include "runtime/watch.h"

namespace npu {
namespace {

using at::Tensor;
using std::optional;

std::shared_ptr<Launcher>& cast_launcher = *new std::shared_ptr<Launcher>;

// Packs or unpacks in one pass, where one side is a whole private storage and the other is plain.
bool copy_across_formats(const Tensor& to, const Tensor& from) {
  if (!on_npu(to) || to.device() != from.device() || to.dtype() != from.dtype() ||
      to.sizes() != from.sizes() || to.is_conj() != from.is_conj() ||
      to.is_neg() != from.is_neg() || from._is_zerotensor() || to.is_quantized()) {
    return false;
  }
  auto target = layout_of(to.storage()), source = layout_of(from.storage());
  if (bool(target) == bool(source)) return false;
  const auto &blocked = target ? to : from, &plain = target ? from : to;
  const auto& layout = target ? *target : *source;
  if (!layout.is_whole(blocked) || !plain.is_contiguous()) return false;
  check_fits_storage(plain);
  layout.transfer(target ? kPack : kUnpack, blocked.data_ptr(), plain.data_ptr(), to.device().index());
  return true;
}

// The common case, such as a cast. It needs no aliases.
bool copy_plain(const Tensor& to, const Tensor& from) {
  if (!is_plain(to) || !is_plain(from) || to.numel() == 0 || from.numel() == 0 ||
      to.device() != from.device() || to.is_alias_of(from)) {
    return false;
  }
  auto lend = [](const Tensor& tensor, const void* data) {
    return engine.borrow(const_cast<void*>(data), tensor.sizes(), tensor.strides(),
                         tensor.scalar_type(), tensor.get_device());
  };
  check_fits_storage(to);
  check_fits_storage(from);
  void* target = to.mutable_data_ptr();
  if (cast_launcher && !kernels_suspended()) {
    std::array<c10::IValue, 2> arguments{to, from};
    if (auto plan = cast_launcher->plan(arguments, to.get_device())) {
      cast_launcher->run(*plan, arguments, to.get_device());
      return true;
    }
  }
  lend(to, target).copy_(lend(from, from.const_data_ptr()));
  return true;
}

void check_copy_rank(const Tensor& to, const Tensor& from) {
  if (to.dim() <= 8 || to.device() != from.device()) return;
  if (to.numel() == 0 || (to.is_contiguous() && from.is_contiguous()) || !user_is_asking()) return;
  chip.judge(Rule::kCopyRank, std::to_string(to.dim()));
}

void copy_values(const Tensor& self, const Tensor& source, bool non_blocking, c10::DeviceIndex device) {
  EngineScope scope(device);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (copy_plain(self, source) || copy_across_formats(self, source)) return;
  // Between two devices, the copy comes after the source's earlier work and before its later work.
  optional<c10::Stream> other;
  if (!engine.is_cpu() && on_npu(self) && on_npu(source) && source.device() != self.device()) {
    (other = current_stream(source.device().index()))->synchronize();
  }
  Aliases aliases(device);
  auto target = aliases.open(self, Aliases::kWrite);
  target.copy_(aliases.open(source, Aliases::kRead), non_blocking);
  aliases.close();
  if (other) current_stream(device).synchronize();
}

void copy_now(const Tensor& self, const Tensor& source, bool non_blocking, c10::DeviceIndex device) {
  if (C10_UNLIKELY(dry::is_on)) return dry::copy(self, source, [&] { copy_values(self, source, non_blocking, device); });
  if (hollow_blocks && hollow::holds(self)) hollow::guard_write(self);
  copy_values(self, source, non_blocking, device);
}

bool defer_copy(const Tensor& self, const Tensor& source, bool non_blocking, c10::DeviceIndex device) {
  static const auto op = find_operator("aten::copy_");
  auto run = [device](Stack& stack) {
    copy_now(stack[0].toTensor(), stack[1].toTensor(), stack[2].toBool(), device);
    stack.resize(1);
  };
  Stack stack{self, source, non_blocking};
  bool reads_host_memory = non_blocking && (source.dim() > 0 || source.is_pinned());
  return graphs::defer({.name = "aten::copy_", .op = op, .run = run, .written = 1, .device = device,
                        .reads_host_memory = reads_host_memory},
                       stack, stack.size());
}

const Alert* copy_alert = nullptr;  // install_copies sets it

Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking) {
  static const auto op = find_operator("aten::copy_");
  copy_alert->examine(op, {self, source, non_blocking});
  check_copy_rank(self, source);
  auto device = (on_npu(self) ? self : source).device().index();
  if (watch.applies()) graphs::watch_launch(op, {self, source, non_blocking}, device, /*waits=*/false);
  bool defers = graphs::defers(device) || (on_npu(source) && graphs::defers(source.device().index()));
  if (!defers || !defer_copy(self, source, non_blocking, device)) copy_now(self, source, non_blocking, device);
  return self;
}

}  // namespace

void set_cast_launcher(std::shared_ptr<Launcher> launcher) { cast_launcher = std::move(launcher); }

void install_copies() {
  copy_alert = &alert_for("aten::copy_");
  for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::QuantizedPrivateUse1}) {
    (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))->impl("copy_", TORCH_FN(copy_));
  }
}

}  // namespace npu
