#include "torch/recording.h"

#include "engine/engine.h"
#include "torch/errors.h"
#include "torch/trace.h"

namespace torchwick::backend {

Recording::Recording(const std::function<void()>& function, const std::vector<at::Tensor>& arguments, bool sizes_vary) {
  engine::Engine& engine = engine::Engine::of_device(arguments.at(0).device().index());
  runtime_ = &engine.runtime();
  ir::Graph graph;
  {
    Trace trace(Trace::Unknown::Capture);
    for (const at::Tensor& argument : arguments) trace.add_input(argument.storage());
    TORCH_CHECK(trace.inputs().size() == arguments.size(), "a recording's arguments may not share memory");
    function();
    for (const c10::Storage& storage : trace.inputs()) {
      if (sizes_.size() >= arguments.size()) captured_.push_back(storage.getWeakStorageImpl());
      sizes_.push_back(storage.nbytes());
    }
    graph = std::move(trace.graph());
  }
  if (sizes_vary) engine.prepare_other_sizes(graph);
  executable_ = with_torch_errors([&] { return engine.build(std::move(graph)); });
}

Recording::Bound Recording::bind(const std::vector<at::Tensor>& arguments) const {
  TORCH_CHECK(arguments.size() + captured_.size() == sizes_.size(), "a recording got another number of arguments");
  Bound bound;
  for (const at::Tensor& argument : arguments) bound.storages.push_back(argument.storage());
  for (const auto& storage : captured_) bound.storages.emplace_back(storage.lock());
  for (const c10::Storage& storage : bound.storages) {
    TORCH_CHECK(storage && storage.nbytes() == sizes_[bound.memory.size()],
                "a tensor that the recorded function used has been freed or resized");
    bound.memory.push_back(allocation_of(storage)->block.get());
  }
  return bound;
}

void Recording::run(const std::vector<at::Tensor>& arguments) const {
  const Bound bound = bind(arguments);
  with_torch_errors([&] { runtime_->run(*executable_, bound.memory); });
}

void Recording::repeat(const std::vector<at::Tensor>& arguments, engine::DecodeLoop& loop, int64_t steps,
                       const engine::DecodeLoop::Observer& observer) const {
  const Bound bound = bind(arguments);
  with_torch_errors([&] {
    loop.run({*runtime_, *executable_, bound.memory, *bound.memory.at(0), *bound.memory.at(1)}, steps, observer);
  });
}

}  // namespace torchwick::backend
