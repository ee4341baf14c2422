#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <span>

#include "ir/graph.h"
#include "kernels/target.h"
#include "runtime/devices.h"

namespace torchwick::engine {

// Where each device's choice of tiles is kept. Must come before any device is used.
void set_cache_folder(std::filesystem::path folder);

// Compiles graphs for one device and runs them.
class Engine {
 public:
  Engine(runtime::Runtime& runtime, const runtime::Adapter& adapter);

  static Engine& of_device(int index);

  runtime::Runtime& runtime() const { return runtime_; }

  // For the small graphs of eager ops, which recur. `arguments` are the graph's external buffers, in order.
  void run(ir::Graph graph, std::span<runtime::Memory* const> arguments);
  std::shared_ptr<const runtime::Executable> build(ir::Graph graph);
  // Builds the shaders that the graph would need at other sizes, so that a longer input never waits for one.
  void prepare_other_sizes(const ir::Graph& graph);

  // Lets a test count shaders, whatever the tests before it compiled.
  void forget_shaders();
  // Lets tests run the kernels meant for GPUs on a software adapter.
  void tune_for_software(bool software);
  // Lets tests run one tile of the matmul kernel, or with none, time them even on a software adapter.
  void use_tile(std::optional<size_t> tile);

 private:
  runtime::Runtime& runtime_;
  kernels::TileChooser by_timing_;
  kernels::Target target_;
  std::mutex mutex_;
  Key key_;
  LruCache<std::shared_ptr<const runtime::Executable>> plans_{2048};
};

}  // namespace torchwick::engine
