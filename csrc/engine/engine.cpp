#include "engine/engine.h"

#include <map>
#include <utility>

#include "base/parallel.h"
#include "compiler/compile.h"
#include "engine/tuner.h"
#include "kernels/tiles.h"

namespace torchwick::engine {
namespace {

// Between them, these hold every choice for a matmul, for a map beside either kind of it, and for an attention.
constexpr kernels::Variants kVariantsToCover[] = {
    {.rows = kernels::kRowClasses[0], .large_maps = false, .many_keys = false, .split_keys = false},
    {.rows = kernels::kRowClasses[0], .large_maps = true, .many_keys = true, .split_keys = false},
    {.rows = kernels::kRowClasses[1], .large_maps = false, .many_keys = true, .split_keys = true},
    {.rows = kernels::kRowClasses[2], .large_maps = false, .many_keys = false, .split_keys = false},
    {.rows = kernels::kRowClasses[3], .large_maps = false, .many_keys = true, .split_keys = false},
    {.rows = kernels::kRowClasses[4], .large_maps = true, .many_keys = true, .split_keys = true},
    {.rows = kernels::kRowClasses[5], .large_maps = true, .many_keys = true, .split_keys = false},
};
// The first ones hold every choice that a software adapter has.
constexpr size_t kSoftwareVariants = 2;

std::filesystem::path& cache_folder() {
  static std::filesystem::path folder;
  return folder;
}

}  // namespace

void set_cache_folder(std::filesystem::path folder) { cache_folder() = std::move(folder); }

Engine::Engine(runtime::Runtime& runtime, const runtime::Adapter& adapter)
    : runtime_(runtime), target_{runtime.capabilities()} {
  by_timing_ = std::bind_front(&Tuner::fastest_tile, std::make_shared<Tuner>(runtime, adapter, cache_folder()));
  // A CPU would take seconds to time what it rarely runs.
  if (!target_.capabilities.software) target_.choose_tile = by_timing_;
}

Engine& Engine::of_device(int index) {
  runtime::Runtime& runtime = runtime::open_device(index);
  static std::mutex mutex;
  static auto* engines = new std::map<int, Engine>;
  const std::lock_guard lock(mutex);
  return engines->try_emplace(index, runtime, runtime::device_adapters()[index]).first->second;
}

void Engine::run(ir::Graph graph, std::span<runtime::Memory* const> arguments) {
  std::unique_lock lock(mutex_);
  key_.clear();
  add_to_key(graph, key_);
  const auto executable = plans_.find_or_make(key_.bytes(), [&] { return build(std::move(graph)); });
  lock.unlock();
  runtime_.run(*executable, arguments);
}

std::shared_ptr<const runtime::Executable> Engine::build(ir::Graph graph) {
  return runtime_.load(compiler::compile(std::move(graph), target_));
}

void Engine::prepare_other_sizes(const ir::Graph& graph) {
  std::vector<plan::Plan> plans(target_.capabilities.software ? kSoftwareVariants : std::size(kVariantsToCover));
  in_parallel(plans.size(), [&](size_t i) {
    plans[i] = compiler::compile(graph, {target_.capabilities, kVariantsToCover[i], target_.choose_tile});
  });
  runtime_.build_pipelines(plans);
}

void Engine::forget_shaders() {
  const std::lock_guard lock(mutex_);
  plans_.clear();
  runtime_.forget_pipelines();
}

void Engine::tune_for_software(bool software) {
  const std::lock_guard lock(mutex_);
  target_.capabilities.software = software;
  plans_.clear();
}

void Engine::use_tile(std::optional<size_t> tile) {
  const std::lock_guard lock(mutex_);
  target_.choose_tile = tile ? kernels::TileChooser([tile](auto...) { return *tile; }) : by_timing_;
  plans_.clear();
}

}  // namespace torchwick::engine
