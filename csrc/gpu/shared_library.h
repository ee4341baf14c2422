#pragma once

#include <filesystem>

namespace torchwick::gpu {

// Both return null on failure. A library stays loaded until the process ends.
void* open_shared_library(const std::filesystem::path& path);
void* find_symbol(void* library, const char* name);

}  // namespace torchwick::gpu
