#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <string_view>

namespace torchwick::backend {

// Call it before any work goes through the CPU. It warns once for each `op`, or raises under TORCHWICK_STRICT=1.
// `reason` completes "has no kernel on webgpu".
void count_fallback(const std::string& op, std::string_view reason);

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack, std::string_view reason);

void register_cpu_fallback();

}  // namespace torchwick::backend
