// `copy_`, which may cross devices and private formats, and so cannot go over the bridge.
#pragma once

#include "bridge/launcher.h"

namespace npu {

void install_copies();
// It is asked about copies between plain tensors on one device, as (target, source).
void set_cast_launcher(std::shared_ptr<Launcher> launcher);

}  // namespace npu
