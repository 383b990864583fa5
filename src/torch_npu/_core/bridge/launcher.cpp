#include "bridge/launcher.h"

#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "bridge/factories.h"
#include "runtime/guard.h"
#include "runtime/versions.h"

namespace npu {
namespace {

constexpr size_t kMostPlans = 4096;
constexpr size_t kTallies = 2048;
constexpr int64_t kElementsInACall = 1 << 13;  // so many cost about as much as a call itself
constexpr int64_t kSmallestPlannedCopy = 1 << 14;  // below this, planning costs more than it saves

c10::IValue wrapped_number(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
  return tensor.item();
}

bool is_transpose_of(const Layout& layout, const at::Tensor& view) {
  const auto& sizes = layout.sizes;
  return sizes.size() == 2 && view.itemsize() == size_t(layout.itemsize) &&
         view.sizes() == at::IntArrayRef{sizes[1], sizes[0]} && view.strides() == at::IntArrayRef{1, sizes[1]};
}

template <class... Arguments>
void call_driver(void* function, Arguments... arguments) {
  int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  TORCH_CHECK(status == 0, "An npu kernel failed to launch: CUDA driver error ", status);
}

void launch_on_cuda(const Plan::Launch& launch, Words& words, c10::DeviceIndex device) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  static void *const get_context = dlsym(driver, "cuCtxGetCurrent"),
              *const launch_kernel = dlsym(driver, "cuLaunchKernel");
  const auto* guard = c10::impl::getDeviceGuardImpl(engine.type);
  auto stream = engine.stream(current_stream(device));
  void* context = nullptr;
  call_driver(get_context, &context);
  if (!context) guard->synchronizeDevice(stream.device_index());  // binds a new thread to the card
  c10::SmallVector<void*, 64> parameters;
  for (auto& word : words) parameters.push_back(&word);
  call_driver(launch_kernel, launch.function, unsigned(launch.tasks), 1u, 1u,
              unsigned(launch.threads), 1u, 1u, 0u, versions::native_handle(stream),
              parameters.data(), static_cast<void**>(nullptr));
}

std::shared_ptr<Launcher>& copy_launcher = *new std::shared_ptr<Launcher>;
thread_local bool suspended_here = false;

}  // namespace

bool describe(const c10::IValue& value, Words& words) {
  if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      return tensor.is_cpu() && describe(wrapped_number(tensor), words);
    }
    if (tensor.layout() != at::kStrided || tensor.is_conj() || tensor.is_neg() ||
        tensor._is_zerotensor() || (!engine.is_cpu() && tensor.is_cpu())) {
      return false;
    }
    bool aligned = tensor.storage_offset() * tensor.itemsize() % 16 == 0 &&
                   reinterpret_cast<uintptr_t>(tensor.storage().data()) % 16 == 0;
    words.append({'T', int64_t(tensor.scalar_type()), aligned, tensor.dim()});
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
  } else if (value.isTensor() || value.isNone()) {
    words.push_back('N');
  } else if (value.isInt()) {
    words.append({'I', value.toInt()});
  } else if (value.isBool()) {
    words.append({'B', value.toBool()});
  } else if (value.isDouble()) {
    words.append({'D', std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isString()) {
    words.append({'S', std::ssize(value.toStringRef())});
    words.append(value.toStringRef().begin(), value.toStringRef().end());
  } else if (value.isList()) {
    words.append({'L', std::ssize(value.toListRef())});
    for (const auto& item : value.toListRef()) {
      if (!item.isInt() && !item.isBool()) return false;
      words.push_back(item.isInt() ? item.toInt() : item.toBool());
    }
  } else {
    return false;
  }
  return true;
}

void launch_on_cpu(const Plan::Launch& launch, const int64_t* words) {
  struct Job {
    void (*kernel)(const int64_t* words, int64_t first_task, int64_t end_task);
    const int64_t* words;
  } job{reinterpret_cast<decltype(Job::kernel)>(launch.function), words};
  if (launch.threads == 1) return job.kernel(job.words, 0, launch.tasks);
  auto work = [](int64_t first, int64_t end, void* context) {
    auto* job = static_cast<Job*>(context);
    job->kernel(job->words, first, end);
  };
  int64_t grain = (launch.tasks + launch.threads - 1) / launch.threads;
  versions::parallel_for(launch.tasks, grain, work, &job);
}

std::optional<Blocking> Blocking::of(at::ArrayRef<c10::IValue> arguments, bool inherited) {
  Blocking blocking{nullptr, {}, inherited};
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const auto& tensor = arguments[i].toTensor();
    if (!on_npu(tensor) || !tensor.has_storage()) continue;
    const auto& layout = layout_of(tensor.storage());
    if (!layout) continue;
    if (!layout->is_whole(tensor) && !is_transpose_of(*layout, tensor)) return {};
    if (blocking.layout && *layout != *blocking.layout) return {};
    blocking.layout = layout;
    blocking.slots.push_back(i);
  }
  return blocking.layout ? std::optional(blocking) : std::nullopt;
}

std::shared_ptr<const Plan> Launcher::plan(at::ArrayRef<c10::IValue> arguments,
                                           c10::DeviceIndex device, const Blocking* blocking,
                                           bool wants_contiguous) {
  Words words{engine.device(device).index(), wants_contiguous};
  if (blocking) {  // the arguments give the layout's sizes and itemsize
    const auto& [layout, slots, inherited] = *blocking;
    words.append({'P', layout->format, layout->block, inherited, std::ssize(slots)});
    words.append(slots.begin(), slots.end());
  }
  for (const auto& argument : arguments) {
    if (!describe(argument, words)) return nullptr;
  }
  std::string_view key(reinterpret_cast<const char*>(words.data()), words.size_in_bytes());
  {
    std::lock_guard lock(mutex_);
    if (auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (patience_ && !is_frequent(Hash()(key), arguments)) return nullptr;
  }
  auto plan = planner_(arguments, engine.device(device), blocking, wants_contiguous);  // takes the GIL
  std::lock_guard lock(mutex_);
  if (plans_.size() >= kMostPlans) plans_.clear();
  return plans_[std::string(key)] = std::move(plan);
}

// Each kind has two places, and takes the one with the lower count.
bool Launcher::is_frequent(size_t kind, at::ArrayRef<c10::IValue> arguments) {
  tallies_.resize(kTallies);
  auto *tally = &tallies_[kind % kTallies], *other = &tallies_[kind / kTallies % kTallies];
  if (tally->kind != kind && (other->kind == kind || other->calls < tally->calls)) tally = other;
  if (tally->kind != kind) {
    *tally = {kind, 1};  // however large, one call is not frequent
    return false;
  }
  tally->calls += 1 + (arguments[0].isTensor() ? arguments[0].toTensor().numel() / kElementsInACall : 0);
  if (tally->calls < patience_) return false;
  *tally = {};
  return true;
}

c10::SmallVector<at::Tensor, 2> Launcher::run(const Plan& plan, at::ArrayRef<c10::IValue> arguments,
                                              c10::DeviceIndex device) {
  c10::SmallVector<const void*, 12> addresses;
  c10::SmallVector<at::Tensor, 12> tensors;
  c10::SmallVector<at::DataPtr, 2> scratch;
  auto add = [&](at::Tensor tensor) {
    addresses.push_back(tensor.defined() ? tensor.const_data_ptr() : nullptr);
    tensors.push_back(std::move(tensor));
  };
  for (const auto& argument : arguments) add(argument.isTensor() ? argument.toTensor() : at::Tensor());
  for (const auto& buffer : plan.buffers) {
    if (buffer.constant.defined()) {
      add(buffer.constant);
    } else if (buffer.blocked) {
      add(empty_with_layout(plan.layout, buffer.dtype, device, kCallerFillsLanes));
    } else if (std::ranges::count(plan.results, std::ssize(tensors))) {
      add(empty_strided_on(device, buffer.sizes, buffer.strides, buffer.dtype));
    } else {
      int64_t nbytes = c10::multiply_integers(buffer.sizes) * c10::elementSize(buffer.dtype);
      void* data = scratch.emplace_back(engine.allocate(nbytes, device)).get();
      if (buffer.zeroed && engine.is_cpu()) std::memset(data, 0, nbytes);
      if (buffer.zeroed && !engine.is_cpu()) engine.borrow(data, {nbytes}, {1}, at::kByte, device).zero_();
      addresses.push_back(data);
      tensors.emplace_back();
    }
  }

  // A byte for each complaint. A GPU reaches them in pinned memory.
  int64_t on_stack = 0;
  auto* flags = &on_stack;
  at::Tensor pinned;
  if (!plan.complaints.empty() && !engine.is_cpu()) {
    pinned = at::empty({1}, at::TensorOptions(at::kLong).pinned_memory(true));
    *(flags = pinned.data_ptr<int64_t>()) = 0;
  }

  for (const auto& launch : plan.launches) {
    Words words(launch.words.begin(), launch.words.end());
    for (size_t i = 0; i < launch.slots.size(); ++i) {
      int64_t slot = launch.slots[i];
      if (slot == Plan::kNoSlot) continue;
      words[i] += reinterpret_cast<intptr_t>(slot == Plan::kComplaintsSlot ? flags : addresses[slot]);
    }
    if (engine.is_cpu()) {
      launch_on_cpu(launch, words.data());
    } else {
      launch_on_cuda(launch, words, device);
    }
  }
  ++runs_;

  if (pinned.defined()) current_stream(device).synchronize();
  for (size_t i = 0; i < plan.complaints.size(); ++i) {
    if (!reinterpret_cast<const char*>(flags)[i]) continue;
    TORCH_CHECK(plan.complaints[i].empty(), plan.complaints[i]);
    throw Declined();
  }
  c10::SmallVector<at::Tensor, 2> results;
  for (auto slot : plan.results) {
    results.push_back(slot == Plan::kNoSlot ? at::Tensor() : std::move(tensors[slot]));
  }
  return results;
}

bool kernels_suspended() {
  return suspended_here || torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

bool suspend_kernels(bool suspended) { return std::exchange(suspended_here, suspended); }

void set_copy_launcher(std::shared_ptr<Launcher> launcher) { copy_launcher = std::move(launcher); }

void transfer_lanes(Direction direction, const at::Tensor& packed, const at::Tensor& unpacked,
                    c10::DeviceIndex device) {
  const auto &to = direction == kPack ? packed : unpacked, &from = direction == kPack ? unpacked : packed;
  if (to.numel() >= kSmallestPlannedCopy) {
    std::array<c10::IValue, 3> arguments{to, from, direction == kPack};
    if (auto plan = copy_launcher->plan(arguments, device)) {
      copy_launcher->run(*plan, arguments, device);
      return;
    }
  }
  to.copy_(from);
}

}  // namespace npu
