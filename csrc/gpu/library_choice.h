#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "gpu/adapter.h"

namespace torchwick::gpu {

// Its package is a Python module that exports no symbols, so Python loads it.
struct LoadedDawn {
  // That of `wgpuGetProcAddress`, or 0 and the end of a sentence that starts with "Dawn".
  uintptr_t address = 0;
  std::string why_absent = "is not installed";
};

// False if its package was absent from the build.
bool is_built_with_dawn();

struct LibraryFiles {
  // "wgpu", "dawn", or empty to choose.
  std::string asked_for;
  // Empty if it is not installed.
  std::filesystem::path wgpu;
  LoadedDawn dawn;
  // Where Dawn keeps compiled shaders, if anywhere. wgpu-native cannot.
  std::filesystem::path shader_cache;
};

// Must come before anything else here.
void set_library_files(LibraryFiles files);

struct LibraryChoice {
  std::string name;
  std::string reason;
  const Library* library;
  // Every adapter, best first. They last as long as the process.
  std::vector<Adapter> adapters;
};

// Dawn if it reaches the GPU's tensor cores and loses no device, and otherwise wgpu-native.
const LibraryChoice& library_choice();

}  // namespace torchwick::gpu
