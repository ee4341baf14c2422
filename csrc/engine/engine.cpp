#include "engine/engine.h"

#include <array>
#include <atomic>
#include <utility>

#include "base/parallel.h"
#include "compiler/compile.h"
#include "engine/targets.h"
#include "engine/tuner.h"
#include "kernels/matmul/tiles.h"
#include "runtime/counters.h"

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
// The first ones hold every choice that the software profile has.
constexpr size_t kSoftwareVariants = 2;

std::filesystem::path& cache_folder() {
  static std::filesystem::path folder;
  return folder;
}

kernels::Target target_for(const Options& options, kernels::Target target) {
  target.options = options;
  return target;
}

}  // namespace

void set_cache_folder(std::filesystem::path folder) { cache_folder() = std::move(folder); }

plan::Plan compile_for(ir::Graph graph, const Capabilities& capabilities, std::string_view profile,
                       const Options& options) {
  return compiler::compile(std::move(graph), target_for(options, {capabilities, kernels::profile_named(profile)}));
}

Engine::Engine(runtime::Runtime& runtime, const runtime::Adapter& adapter) : runtime_(runtime), adapter_(adapter) {
  configure(Settings::of_process().kernels);
  // The probes' memory is not the user's.
  runtime_.release_idle_memory();
  runtime_.reset_memory_peaks();
}

Engine& Engine::of_device(int index) {
  runtime::Runtime& runtime = runtime::open_device(index);
  static std::array<std::atomic<Engine*>, runtime::kMostDevices> engines;
  if (engines[index] == nullptr) {
    static Mutex mutex;
    const std::lock_guard lock(mutex);
    if (engines[index] == nullptr) engines[index] = new Engine(runtime, runtime::device_adapters()[index]);
  }
  return *engines[index];
}

void Engine::configure(const KernelSettings& settings) {
  const std::lock_guard lock(mutex_);
  target_ = find_target(runtime_, adapter_, settings);
  by_timing_ = std::bind_front(&Tuner::best_of, std::make_shared<Tuner>(runtime_, adapter_, target_, cache_folder()));
  // A CPU would take seconds to time what it rarely runs.
  if (adapter_.capabilities.kind != AdapterKind::Software && !settings.has_no_gpu) target_.autotuner = by_timing_;
  plans_.clear();
}

void Engine::run(ir::Graph graph, std::span<runtime::Memory* const> arguments) {
  std::unique_lock lock(mutex_);
  key_.clear();
  add_to_key(graph, key_);
  const auto executable = plans_.find_or_make(key_.bytes(), [&] { return build(std::move(graph)); });
  lock.unlock();
  runtime_.run(*executable, arguments);
}

plan::Plan Engine::compile(ir::Graph graph, const Options& options) const {
  ++runtime::counters().plans_compiled;
  return compiler::compile(std::move(graph), target_for(options, target_));
}

void Engine::prepare_other_sizes(const ir::Graph& graph, const Options& options) {
  std::vector<plan::Plan> plans(target_.profile.threads_cooperate ? std::size(kVariantsToCover) : kSoftwareVariants);
  in_parallel(plans.size(), [&](size_t i) {
    kernels::Target target = target_for(options, target_);
    target.variants = kVariantsToCover[i];
    plans[i] = compiler::compile(graph, target);
  });
  runtime_.build_pipelines(plans);
}

void Engine::forget_shaders() {
  const std::lock_guard lock(mutex_);
  plans_.clear();
  runtime_.forget_pipelines();
}

void Engine::force_candidate(std::optional<size_t> candidate) {
  const std::lock_guard lock(mutex_);
  const auto forced = [candidate = candidate.value_or(0)](const kernels::Candidates& candidates) {
    return candidate % candidates.count;
  };
  target_.autotuner = candidate ? forced : by_timing_;
  plans_.clear();
}

}  // namespace torchwick::engine
