// These open an adapter, on the file of wgpu-native that TORCHWICK_TEST_WGPU names.

#include <gtest/gtest.h>

#include <array>
#include <iostream>

#include "base/files.h"
#include "engine/engine.h"
#include "plan/module.h"
#include "test_folder.h"
#include "weights/loader.h"

namespace torchwick {
namespace {

using ir::DType;
using ir::Layout;

class OnDevice : public testing::Test {
 protected:
  void SetUp() override {
    const std::filesystem::path library = environment_text("TORCHWICK_TEST_WGPU");
    if (library.empty()) GTEST_SKIP() << "TORCHWICK_TEST_WGPU is not set";
    // A user's name is part of the path to every package.
    [[maybe_unused]] static const bool is_set = [&] {
      const std::filesystem::path folder = empty_folder("package");
      std::filesystem::copy(library, folder);
      runtime::set_library_files(
          {.asked_for = "wgpu", .wgpu = folder / library.filename(), .dawn = {}, .shader_cache = {}});
      engine::set_cache_folder(folder);
      return true;
    }();
  }
};

TEST_F(OnDevice, AWeightFromASavedModuleGoesThroughAKernel) {
  constexpr int64_t kCount = 100'000;
  constexpr int64_t kBytes = 4 * kCount;
  std::vector<float> values(kCount);
  for (int64_t i = 0; i < kCount; ++i) values[i] = static_cast<float>(i);
  const std::filesystem::path file = empty_folder() / "model";
  try_to_replace(file, "head" + std::string(reinterpret_cast<const char*>(values.data()), kBytes));
  plan::Module module;
  module.declare("weight", {{DType::F32, "", kBytes}, 0, true, {{file}, kBytes, {4}}});
  const runtime::Block weight = weights::Loader().load(plan::Module::open(module.save()).buffers.at("weight"));

  ir::Graph graph;
  const auto argument = [&] {
    return ir::load(graph.add_buffer(kBytes, true), DType::F32, Layout::contiguous(kCount));
  };
  const ir::Expr input = argument();
  graph.nodes.push_back(ir::map({argument(), input * ir::constant(3.0F)}));
  engine::Engine& engine = engine::Engine::of_device(0);
  const runtime::Block result = engine.runtime().allocate(kBytes);
  engine.run(graph, std::array{weight.get(), result.get()});
  engine.runtime().download(std::array{runtime::Download{result.get(), 0, std::as_writable_bytes(std::span(values))}});
  for (int64_t i = 0; i < kCount; ++i) ASSERT_EQ(values[i], 3 * i);
}

TEST_F(OnDevice, MemoryIsKnownFromVulkanOrElseForAGpuThatSharesTheSystems) {
  gpu::Adapter adapter = runtime::device_adapters()[0];
  std::cout << "The adapter is " << adapter.name << ", through " << adapter.backend << "\n";
  const auto total = [&] { return gpu::memory_size(adapter).value_or(gpu::MemorySize{}).total; };
  // Only Vulkan knows the memory of a card.
  adapter.capabilities.kind = AdapterKind::Discrete;
  EXPECT_EQ(total() > 0, adapter.backend == "Vulkan");
  adapter.name = "unknown to Vulkan";
  EXPECT_EQ(total(), 0);
  adapter.capabilities.kind = AdapterKind::Integrated;
  EXPECT_GT(total(), 256 * kMiB);
}

}  // namespace
}  // namespace torchwick
