#pragma once

#include "base/settings.h"
#include "kernels/target.h"
#include "runtime/devices.h"

namespace torchwick::engine {

// What kernels may assume of an open device: what its adapter offers, the settings allow and the probes confirm.
kernels::Target find_target(runtime::Runtime& runtime, const runtime::Adapter& adapter, const KernelSettings& settings);

}  // namespace torchwick::engine
