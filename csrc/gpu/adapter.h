#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/capabilities.h"

struct WGPUAdapterImpl;

namespace torchwick::gpu {

class Library;

struct Adapter {
  WGPUAdapterImpl* handle;
  std::string name;
  std::string vendor;
  std::string driver;
  std::string backend;
  // The vendor's and the device's PCI ids.
  uint64_t model;
  std::vector<std::string> features;
  Capabilities capabilities;
};

std::string_view name_of(AdapterKind kind);

// Best first.
std::vector<Adapter> list_adapters(const Library& library);

// Those that become devices: the one that `wanted` names by number or by part of its name, or else every GPU, or else
// a software adapter.
std::vector<Adapter> choose_adapters(const std::vector<Adapter>& adapters, const std::string& wanted);

}  // namespace torchwick::gpu
