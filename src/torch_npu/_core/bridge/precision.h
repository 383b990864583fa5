// Runs a half-precision call in float32, and rounds once.
#pragma once

#include "bridge/bridge.h"

namespace npu {

// The half type that all floating arguments share, the route's float32 ones aside, or Undefined.
at::ScalarType shared_half_type(const Route& route, at::ArrayRef<c10::IValue> arguments);
bool prefers_float32(const Route& route, at::ScalarType half, at::ArrayRef<c10::IValue> arguments);
// Whether the first tensor is far larger than all the others.
bool uses_small_part(at::ArrayRef<c10::IValue> arguments);
void call_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack,
                     const Route& route, at::ScalarType half);

}  // namespace npu
