#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "gpu/adapter.h"

namespace torchwick::gpu {

struct LibraryFiles {
  // "wgpu", "dawn", or empty to choose.
  std::string asked_for;
  // Each is empty if it is not installed.
  std::filesystem::path wgpu;
  std::filesystem::path dawn;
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
