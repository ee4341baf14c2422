#pragma once

#include <functional>
#include <span>

#include "base/capabilities.h"
#include "plan/plan.h"

// A probe is a small shader that finds out whether this GPU does what WGSL does not promise, and a fast variant needs.
namespace torchwick::kernels {

// Runs a plan whose one argument is these words, and fills them.
using ProbeRunner = std::function<void(plan::Plan plan, std::span<uint32_t> words)>;

// Tries all of `hoped_for` but its matrices. Its argument has a word for each thread, which is zero if all went well.
plan::Plan basic_probe(const Capabilities& hoped_for);
constexpr int kProbeThreads = 256;

// What is left of `hoped_for` once the probes have tried it.
Capabilities probe(Capabilities hoped_for, const ProbeRunner& run);

}  // namespace torchwick::kernels
