#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "ir/graph.h"
#include "kernels/target.h"
#include "runtime/devices.h"

namespace torchwick::engine {

using kernels::kDecode;
using kernels::kPrefill;
using kernels::Options;

// Where each device's tuning is kept. Must come before any device is used.
void set_cache_folder(std::filesystem::path folder);

// For a device that is elsewhere, so nothing is timed.
plan::Plan compile_for(ir::Graph graph, const Capabilities& capabilities, std::string_view profile,
                       const Options& options);

// Compiles graphs for one device and runs them.
class Engine {
 public:
  Engine(runtime::Runtime& runtime, const runtime::Adapter& adapter);

  static Engine& of_device(int index);

  runtime::Runtime& runtime() const { return runtime_; }
  const Capabilities& capabilities() const { return target_.capabilities; }
  std::string_view profile() const { return target_.profile.name; }
  // Probes the device again, and picks kernels by these settings from now on. No other thread may be using it.
  void configure(const KernelSettings& settings);

  // For the small graphs of eager ops, which recur. `arguments` are the graph's external buffers, in order.
  void run(ir::Graph graph, std::span<runtime::Memory* const> arguments);
  plan::Plan compile(ir::Graph graph, const Options& options = {}) const;
  std::shared_ptr<const runtime::Executable> build(ir::Graph graph) { return runtime_.load(compile(std::move(graph))); }
  // Builds the shaders that the graph would need at other sizes, so that a longer input never waits for one.
  void prepare_other_sizes(const ir::Graph& graph, const Options& options = {});

  // Lets a test count shaders, whatever the tests before it compiled.
  void forget_shaders();
  // Lets tests run one candidate of every tuned kernel, or with none, time them even on a software adapter.
  void force_candidate(std::optional<size_t> candidate);

 private:
  runtime::Runtime& runtime_;
  const runtime::Adapter& adapter_;
  kernels::Autotuner by_timing_;
  kernels::Target target_;
  Mutex mutex_;
  Key key_;
  LruCache<std::shared_ptr<const runtime::Executable>> plans_{2048};
};

}  // namespace torchwick::engine
