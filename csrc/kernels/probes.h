#pragma once

#include <functional>
#include <span>

#include "base/capabilities.h"
#include "plan/plan.h"

// A probe is a small shader that finds out whether this GPU does what WGSL does not promise, and a fast variant needs.
namespace torchwick::kernels {

// Runs a plan whose one argument is these words, and fills them.
using ProbeRunner = std::function<void(plan::Plan plan, std::span<uint32_t> words)>;

// What is left of `hoped_for` once the probes have tried it.
Capabilities probe(Capabilities hoped_for, const ProbeRunner& run);

}  // namespace torchwick::kernels
