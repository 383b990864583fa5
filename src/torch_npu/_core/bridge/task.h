// A kernel's launch, kept for later with the addresses that it reads and writes.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <bitset>

#include "bridge/compound.h"
#include "bridge/dispatch.h"
#include "runtime/chip.h"
#include "runtime/launch_mode.h"

namespace npu::graphs {

struct Kernel {
  std::string name;
  std::optional<c10::OperatorHandle> op = {};  // if the arguments follow its schema
  std::function<void(Stack&)> run = {};        // replaces the arguments by the results
  std::bitset<128> written = {};
  c10::DeviceIndex device = 0;
  bool has_results = true;
  bool is_repeatable = false;  // a failed call may be tried again: no other rank takes part
  bool reads_host_memory = false;  // at each replay; otherwise a host tensor's value is kept
  bool reads_requires_grad = false;
  bool grad_mode = at::GradMode::is_enabled(), is_reused = in_reused_kernel;
};

// The state in which a kernel runs, whatever modes its thread is in.
class KernelScope {
 public:
  explicit KernelScope(const Kernel& kernel);
  ~KernelScope();

 private:
  Direct direct_{Direct::kUnbooked};
  c10::InferenceMode inference_{false};
  at::AutoGradMode grad_;
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::DeviceGuard device_;
  at::impl::TorchFunctionDisabledState functions_;
  bool reused_;
};

struct Task {
  Kernel kernel;
  Stack arguments;
  std::vector<at::Tensor> results;  // for each dense part of each result; undefined for an alias

  void run() const;
};

// A tensor like `model`, with each dense part converted. A dense tensor is its own only part.
at::Tensor with_parts(const at::Tensor& model, ConvertPart convert);
// A copy of a host tensor that the kernel can take in its place.
at::Tensor host_copy(const Kernel& kernel, const at::Tensor& tensor);
// The first `nbytes` of an npu storage as they lie, as an engine tensor.
at::Tensor raw_bytes(const c10::Storage& storage, size_t nbytes);

}  // namespace npu::graphs
