#pragma once

#include "base/settings.h"
#include "kernels/target.h"
#include "runtime/devices.h"

namespace torchwick::engine {

// What kernels may assume of an open device: what its adapter offers, the settings allow and the probes confirm.
kernels::Target find_target(runtime::Runtime& runtime, const runtime::Adapter& adapter, const KernelSettings& settings);

// For a device that is elsewhere: a plan that fills its one argument with zeros only if that device has all of these.
plan::Plan probe_for(const Capabilities& hoped_for);
int64_t probe_bytes();

}  // namespace torchwick::engine
