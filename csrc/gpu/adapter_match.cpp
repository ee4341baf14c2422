#include "gpu/adapter_match.h"

#include <algorithm>

#include "base/error.h"

namespace torchwick::gpu {
namespace {

// Metal has no PCI ids: wgpu-native reports zeros, and Dawn what it can find out. Both pass on Metal's name.
bool is_same_kind_of_card(const Adapter& one, const Adapter& other) {
  return one.backend == other.backend && (one.backend == "Metal" ? one.name == other.name : one.model == other.model);
}

}  // namespace

std::vector<Adapter> with_dawns_adapters(const std::vector<Adapter>& of_wgpu, const std::vector<Adapter>& of_dawn,
                                         const std::string& wanted) {
  const std::vector<Adapter> chosen = choose_adapters(of_wgpu, wanted);
  std::vector<Adapter> adapters = of_wgpu;
  for (const Adapter& adapter : chosen) {
    const auto is_twin = [&](const Adapter& other) { return is_same_kind_of_card(adapter, other); };
    const auto found = std::ranges::find_if(of_dawn, is_twin);
    if (found == of_dawn.end()) fail("Dawn does not offer \"{}\" through {}", adapter.name, adapter.backend);
    if (std::ranges::count_if(of_wgpu, is_twin) > 1) fail("Dawn cannot tell several \"{}\" apart", adapter.name);
    if (std::ranges::count_if(chosen, is_twin) > 1) fail("Dawn cannot open \"{}\" twice", adapter.name);
    if (&adapter == chosen.data() && !found->capabilities.matrices) {
      fail("Dawn finds no tensor cores on \"{}\"", adapter.name);
    }
    Adapter& entry = *std::ranges::find_if(adapters, is_twin);
    entry = *found;
    entry.name = adapter.name;
  }
  return adapters;
}

}  // namespace torchwick::gpu
