#include "gpu/adapter.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "base/error.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

AdapterKind kind_of(WGPUAdapterType type) {
  switch (type) {
    case WGPUAdapterType_DiscreteGPU: return AdapterKind::Discrete;
    case WGPUAdapterType_IntegratedGPU: return AdapterKind::Integrated;
    case WGPUAdapterType_CPU: return AdapterKind::Software;
    default: return AdapterKind::Other;
  }
}

std::string_view backend_of(WGPUBackendType type) {
  if (type == WGPUBackendType_Vulkan) return "Vulkan";
  return type == WGPUBackendType_Metal ? "Metal" : "Direct3D 12";
}

// wgpu-native reports the specification's floor, not the adapter's own. A probe checks this table.
int narrowest_subgroup(const WGPUAdapterInfo& info) {
  constexpr uint32_t kNvidia = 0x10de;
  constexpr uint32_t kAmd = 0x1002;
  constexpr uint32_t kIntel = 0x8086;
  if (info.vendorID == kNvidia || info.vendorID == kAmd || text_of(info.device).starts_with("Apple M")) return 32;
  return info.vendorID == kIntel ? 8 : static_cast<int>(std::max(info.subgroupMinSize, 4U));
}

Adapter describe(const Library& library, WGPUAdapter handle) {
  WGPUAdapterInfo info{};
  WGPULimits limits{};
  library.AdapterGetInfo(handle, &info);
  library.AdapterGetLimits(handle, &limits);

  Adapter adapter{};
  adapter.handle = handle;
  adapter.name = text_of(info.device);
  adapter.vendor = text_of(info.vendor);
  adapter.driver = text_of(info.description);
  adapter.backend = backend_of(info.backendType);
  adapter.model = uint64_t{info.vendorID} << 32 | info.deviceID;
  for (const auto& [feature, name] : {std::pair(library.subgroups(), "subgroups"),
                                      {WGPUFeatureName_TimestampQuery, "timestamp-query"},
                                      {WGPUFeatureName_ShaderF16, "shader-f16"}}) {
    if (library.AdapterHasFeature(handle, feature) != 0) adapter.features.emplace_back(name);
  }

  Capabilities& capabilities = adapter.capabilities;
  capabilities.max_buffer_bytes =
      round_down(static_cast<int64_t>(std::min<uint64_t>(limits.maxBufferSize, uint64_t{1} << 40)), kBindingAlignment);
  capabilities.max_binding_bytes = round_down(
      static_cast<int64_t>(std::min<uint64_t>(limits.maxStorageBufferBindingSize, INT32_MAX)), kBindingAlignment);
  // Metal has 31 slots for buffers of all kinds, and more would only grow shaders.
  capabilities.max_storage_buffers = static_cast<int>(std::min(limits.maxStorageBuffersPerShaderStage, 28U));
  capabilities.max_workgroup_threads =
      static_cast<int>(std::min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX));
  capabilities.max_workgroup_bytes = limits.maxComputeWorkgroupStorageSize;
  capabilities.kind = kind_of(info.adapterType);
  capabilities.has_byte_products =
      info.backendType != WGPUBackendType_Metal && !text_of(info.device).starts_with("Apple");
  if (library.AdapterHasFeature(handle, library.subgroups()) != 0) {
    capabilities.min_subgroup_size = narrowest_subgroup(info);
    capabilities.matrices = library.matrix_shape(handle, capabilities.min_subgroup_size);
  }
  if (capabilities.matrices) adapter.features.emplace_back("subgroup-matrices");
  library.AdapterInfoFreeMembers(info);
  return adapter;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

}  // namespace

std::string_view name_of(AdapterKind kind) {
  constexpr std::array<std::string_view, 4> kNames = {"discrete", "integrated", "other", "software"};
  return kNames[static_cast<size_t>(kind)];
}

std::vector<Adapter> list_adapters(const Library& library) {
  std::vector<Adapter> adapters;
  for (WGPUAdapter handle : library.adapters()) adapters.push_back(describe(library, handle));
  std::ranges::stable_sort(adapters, {}, [](const Adapter& adapter) {
    return std::pair(adapter.capabilities.kind, adapter.backend != "Vulkan");
  });
  return adapters;
}

std::vector<Adapter> choose_adapters(const std::vector<Adapter>& adapters, const std::string& wanted) {
  if (adapters.empty()) {
    fail(
        "no WebGPU adapter was found; install your GPU's Vulkan driver, or a software one "
        "(Debian and Ubuntu: apt-get install libvulkan1 mesa-vulkan-drivers)");
  }
  if (wanted.empty()) {
    if (adapters[0].capabilities.kind == AdapterKind::Software) return {adapters[0]};
    // One GPU appears once for each back end that can drive it.
    std::vector<Adapter> gpus;
    std::ranges::copy_if(adapters, std::back_inserter(gpus), [&](const Adapter& adapter) {
      return adapter.capabilities.kind != AdapterKind::Software && adapter.backend == adapters[0].backend;
    });
    return gpus;
  }

  // A name may hold a comma, so only numbers make a list.
  if (const size_t comma = wanted.find(','); comma != std::string::npos && comma > 0 && comma + 1 < wanted.size() &&
                                             wanted.find_first_not_of("0123456789,") == std::string::npos) {
    std::vector<Adapter> listed = choose_adapters(adapters, wanted.substr(comma + 1));
    listed.insert(listed.begin(), choose_adapters(adapters, wanted.substr(0, comma))[0]);
    return listed;
  }

  // Names hold digits too, so a short number is always a position.
  const bool numbered =
      wanted.size() <= 2 && std::ranges::all_of(wanted, [](unsigned char c) { return std::isdigit(c); });
  std::string listing;
  for (size_t i = 0; i < adapters.size(); ++i) {
    const bool named = lower_case(adapters[i].name).find(lower_case(wanted)) != std::string::npos;
    if (numbered ? std::stoul(wanted) == i : named) return {adapters[i]};
    listing += fmt::format("{}{}: {}", i > 0 ? ", " : "", i, adapters[i].name);
  }
  fail("TORCHWICK_ADAPTER is \"{}\", which matches no adapter; there are {}", wanted, listing);
}

}  // namespace torchwick::gpu
