// Autocast, as one boxed kernel. Python lists the operators under each policy.
#pragma once

#include "bridge/dispatch.h"

namespace npu {

enum class CastPolicy {
  kLower,         // to the autocast dtype
  kFloat32,       // to float32
  kFloat32Dtype,  // dtype=float32, unless the caller chose one
  kPromote,       // to the widest among the arguments
};

void install_autocast_fallthrough();
void register_autocast(const c10::OperatorHandle& op, CastPolicy policy);

}  // namespace npu
