// Picks out the calls that may break one of the chip's rules, so that the others pay nothing for
// Python. _ops/aten/alerts.py sets the alerts, and inspects the calls.
#pragma once

#include <atomic>
#include <bitset>

#include "bridge/dispatch.h"

namespace npu {

// For one overload. Any one of the triggers is enough.
struct Alert {
  enum Trigger {
    kAlways = 1, kCapture = 2, kPrivateFormat = 4, kPrivateFormatInCapture = 8, kHighRank = 16,
    kStrided = 32, kEmpty = 64, kMixedDtypes = 128,
  };

  int triggers = 0;
  std::bitset<size_t(at::ScalarType::NumOptions)> dtypes;  // of a tensor, or asked for
  int64_t elements = INT64_MAX;                            // a tensor has at least so many
  bool contiguous_results = false;

  // Throws if the call may not go on. It may take the GIL, so hold no lock.
  void examine(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments) const;
  bool makes_contiguous() const;
  // Gives new results the chip's strides.
  void restride(Stack& stack, size_t first) const;
};

// The reference stays good. Call these with the GIL, or before any operator runs.
Alert& alert_for(const std::string& overload);
void clear_alerts();
void set_inspector(std::function<void(const c10::OperatorHandle&, at::ArrayRef<c10::IValue>)> inspect);

// Set while a traced graph runs, since its views were chosen for PyTorch's strides.
inline thread_local bool keeps_strides = false;

inline std::atomic<int64_t> rules_version{0};  // `clear_alerts` moves it on

// Subclasses and transforms' wrappers make further calls on the tensors inside them.
bool is_ordinary(const at::Tensor& tensor);
bool names_dtype(const c10::Argument& argument);

}  // namespace npu
