// The lists follow each library's source and its users' reports. They were not recorded on these machines.

#include "gpu/adapter_match.h"

#include <gtest/gtest.h>

#include "error_text.h"

namespace torchwick::gpu {
namespace {

using enum AdapterKind;
using Adapters = std::vector<Adapter>;
using Names = std::vector<std::string>;

Adapter card(std::string name, std::string backend, uint64_t vendor, uint32_t device, AdapterKind kind) {
  Adapter adapter{};
  adapter.name = std::move(name);
  adapter.driver = "wgpu";
  adapter.backend = std::move(backend);
  adapter.model = vendor << 32 | device;
  adapter.capabilities.kind = kind;
  return adapter;
}

Adapter apple_m2(uint32_t vendor) { return card("Apple M2 Pro", "Metal", vendor, 0, Integrated); }
Adapter geforce(const char* backend) { return card("NVIDIA GeForce RTX 4080", backend, 0x10de, 0x2704, Discrete); }
Adapter iris(const char* backend) { return card("Intel(R) Iris(R) Xe Graphics", backend, 0x8086, 0x9a49, Integrated); }
Adapter radeon() { return card("AMD Radeon RX 7900 XTX (RADV NAVI31)", "Vulkan", 0x1002, 0x744c, Discrete); }
Adapter lavapipe() { return card("llvmpipe (LLVM 15.0.6, 256 bits)", "Vulkan", 0x10005, 0, Software); }
Adapter warp() { return card("Microsoft Basic Render Driver", "Direct3D 12", 0x1414, 0x8c, Software); }

Adapter in_dawn(Adapter adapter, bool has_tensor_cores = true) {
  adapter.driver = "dawn";
  if (has_tensor_cores) adapter.capabilities.matrices = MatrixShape{8, 8, 8, true, 32};
  return adapter;
}

// Whose each entry is after the match. The devices must be Dawn's, since a handle works only in its own library.
Names owners(const Adapters& of_wgpu, const Adapters& of_dawn, const std::string& wanted = "") {
  const Adapters matched = with_dawns_adapters(of_wgpu, of_dawn, wanted);
  for (const Adapter& device : choose_adapters(matched, wanted)) EXPECT_EQ(device.driver, "dawn") << device.name;
  Names names;
  for (size_t place = 0; place < matched.size(); ++place) {
    EXPECT_EQ(matched[place].name, of_wgpu.at(place).name);
    names.push_back(matched[place].driver);
  }
  return names;
}

std::string refusal(const Adapters& of_wgpu, const Adapters& of_dawn, const std::string& wanted = "") {
  return error_text([&] { with_dawns_adapters(of_wgpu, of_dawn, wanted); });
}

TEST(AdapterMatch, AppleSiliconGetsDawnThoughOnlyDawnNamesItsVendor) {
  EXPECT_EQ(owners({apple_m2(0)}, {in_dawn(apple_m2(0x106b))}), Names{"dawn"});
}

TEST(AdapterMatch, OnMetalTwoCardsWithoutIdsAreNotTwins) {
  const auto amd = [](uint32_t vendor, uint32_t id) {
    return card("AMD Radeon Pro 5500M", "Metal", vendor, id, Discrete);
  };
  const auto uhd = [](uint32_t vendor, uint32_t id) {
    return card("Intel(R) UHD Graphics 630", "Metal", vendor, id, Integrated);
  };
  const Adapters of_wgpu = {amd(0, 0), uhd(0, 0)};
  const Adapters of_dawn = {in_dawn(amd(0x1002, 0x7340), false), in_dawn(uhd(0x8086, 0x3e9b), false)};
  EXPECT_EQ(refusal(of_wgpu, of_dawn), "Dawn finds no tensor cores on \"AMD Radeon Pro 5500M\"");
  EXPECT_EQ(refusal(of_wgpu, {of_dawn[0]}, "1"), "Dawn does not offer \"Intel(R) UHD Graphics 630\" through Metal");
}

TEST(AdapterMatch, OnWindowsACardIsMatchedWithinItsBackEnd) {
  const Adapters of_wgpu = {geforce("Vulkan"), geforce("Direct3D 12"), iris("Vulkan"), iris("Direct3D 12"), warp()};
  // Unless it is asked for a back end, Dawn prefers this one.
  const Adapters direct3d = {in_dawn(geforce("Direct3D 12"), false), in_dawn(iris("Direct3D 12"), false)};
  EXPECT_EQ(refusal(of_wgpu, direct3d), "Dawn does not offer \"NVIDIA GeForce RTX 4080\" through Vulkan");
  EXPECT_EQ(refusal(of_wgpu, direct3d, "1"), "Dawn finds no tensor cores on \"NVIDIA GeForce RTX 4080\"");

  const Adapters both = {direct3d[0], in_dawn(geforce("Vulkan")), direct3d[1], in_dawn(iris("Vulkan"), false)};
  EXPECT_EQ(owners(of_wgpu, both), (Names{"dawn", "wgpu", "dawn", "wgpu", "wgpu"}));
  EXPECT_EQ(owners({geforce("Direct3D 12"), warp()}, {in_dawn(geforce("Direct3D 12"))}), (Names{"dawn", "wgpu"}));
}

TEST(AdapterMatch, OnVulkanIdsMatchAndTheNameStaysWgpus) {
  Adapter renamed = in_dawn(radeon());
  renamed.name = "Radeon";
  EXPECT_EQ(owners({radeon(), lavapipe()}, {renamed}), (Names{"dawn", "wgpu"}));
  EXPECT_EQ(owners({radeon(), lavapipe()}, {renamed}, "navi31"), (Names{"dawn", "wgpu"}));
}

TEST(AdapterMatch, DawnMustOfferEveryDeviceAndTensorCoresOnTheFirst) {
  const Adapters of_wgpu = {geforce("Vulkan"), radeon(), iris("Vulkan"), lavapipe()};
  // It offers only the fastest and the most frugal.
  const Adapters of_dawn = {in_dawn(geforce("Vulkan")), in_dawn(iris("Vulkan"), false)};
  EXPECT_EQ(refusal(of_wgpu, of_dawn), "Dawn does not offer \"AMD Radeon RX 7900 XTX (RADV NAVI31)\" through Vulkan");
  EXPECT_EQ(owners(of_wgpu, of_dawn, "0,2"), (Names{"dawn", "wgpu", "dawn", "wgpu"}));
  EXPECT_EQ(refusal(of_wgpu, of_dawn, "2,0"), "Dawn finds no tensor cores on \"Intel(R) Iris(R) Xe Graphics\"");
}

TEST(AdapterMatch, IdenticalCardsAndOneOpenedTwiceStayWithWgpu) {
  const Adapter one = geforce("Vulkan");
  EXPECT_EQ(refusal({one, one}, {in_dawn(one)}, "1"), "Dawn cannot tell several \"NVIDIA GeForce RTX 4080\" apart");
  EXPECT_EQ(refusal({one}, {in_dawn(one)}, "0,0"), "Dawn cannot open \"NVIDIA GeForce RTX 4080\" twice");
}

}  // namespace
}  // namespace torchwick::gpu
