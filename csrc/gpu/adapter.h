#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/capabilities.h"

struct WGPUAdapterImpl;

namespace torchwick::gpu {

// `name` is "wgpu" or "dawn". Must come before anything else here.
void set_library(std::string name, std::filesystem::path path);

struct Adapter {
  WGPUAdapterImpl* handle;
  std::string name;
  std::string vendor;
  std::string driver;
  std::string backend;
  // "discrete", "integrated", "other" or "software", from best to worst.
  std::string kind;
  std::vector<std::string> features;
  Capabilities capabilities;
};

// Every adapter, best first. They last as long as the process.
const std::vector<Adapter>& all_adapters();

// Those that become devices: the one that `wanted` names by number or by part of its name, or else every GPU, or else
// a software adapter.
std::vector<Adapter> choose_adapters(const std::vector<Adapter>& adapters, const std::string& wanted);

}  // namespace torchwick::gpu
