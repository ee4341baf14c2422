#include "engine/engine.h"

#include <map>
#include <utility>

#include "compiler/compile.h"
#include "runtime/devices.h"

namespace torchwick::engine {

Engine& Engine::of_device(int index) {
  runtime::Runtime& runtime = runtime::open_device(index);
  static std::mutex mutex;
  static auto* engines = new std::map<int, Engine>;
  const std::lock_guard lock(mutex);
  return engines->try_emplace(index, runtime).first->second;
}

void Engine::run(ir::Graph graph, std::span<runtime::Memory* const> arguments) {
  Key key;
  add_to_key(graph, key);
  std::unique_lock lock(mutex_);
  const auto executable = plans_.find_or_make(key.bytes(), [&] { return build(std::move(graph)); });
  lock.unlock();
  runtime_.run(*executable, arguments);
}

std::shared_ptr<const runtime::Executable> Engine::build(ir::Graph graph) {
  return runtime_.load(compiler::compile(std::move(graph), target_));
}

void Engine::prepare_other_sizes(const ir::Graph& graph) {
  for (const kernels::Variants& variants : kernels::kVariantsToCover) {
    runtime_.build_pipelines(compiler::compile(graph, {target_.capabilities, variants}));
  }
}

void Engine::tune_for_software(bool software) {
  const std::lock_guard lock(mutex_);
  target_.capabilities.software = software;
  plans_.clear();
}

}  // namespace torchwick::engine
