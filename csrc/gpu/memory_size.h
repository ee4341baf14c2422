#pragma once

#include <cstdint>
#include <optional>

#include "gpu/adapter.h"

namespace torchwick::gpu {

struct MemorySize {
  int64_t free;
  int64_t total;
};

// WebGPU does not tell, so this asks Vulkan, or the system for a GPU that shares its memory. It may find no answer.
std::optional<MemorySize> memory_size(const Adapter& adapter);

}  // namespace torchwick::gpu
