#pragma once

#include <chrono>

namespace torchwick::gpu {

// Windows rounds the standard library's sleeps up to its timer's tick, usually 15.6 ms: longer than a decode step.
void short_sleep(std::chrono::nanoseconds time);

}  // namespace torchwick::gpu
