#include "torch/recording.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "engine/engine.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

at::Tensor tensor_of(const HostCall::Operand& operand, const std::vector<c10::Storage>& storages) {
  return tensor_over(storages[operand.buffer], operand.dtype, operand.sizes, c10::contiguous_strides(operand.sizes), 0);
}

}  // namespace

Recording::Recording(const std::function<void()>& function, const std::vector<at::Tensor>& arguments, bool sizes_vary)
    : device_(arguments.at(0).device()) {
  ir::Graph graph;
  {
    Trace trace(Trace::Unknown::Capture);
    for (const at::Tensor& argument : arguments) trace.add_input(argument.storage());
    TORCH_CHECK(trace.inputs().size() == arguments.size(), "a recording's arguments may not share memory");
    function();
    for (const c10::Storage& storage : trace.inputs()) {
      if (inputs_.size() >= arguments.size()) captured_.push_back(storage.getWeakStorageImpl());
      inputs_.emplace_back(trace.buffer_of(storage), storage.nbytes());
    }
    graph = std::move(trace.graph());
    calls_ = std::move(trace.host_calls());
  }
  buffer_count_ = graph.buffers.size();
  add_stages(graph, sizes_vary);
}

void Recording::add_stages(const ir::Graph& graph, bool sizes_vary) {
  const auto nodes_of = [&](size_t stage) {
    const size_t first = stage > 0 ? calls_[stage - 1].nodes_before : 0;
    const size_t end = stage < calls_.size() ? calls_[stage].nodes_before : graph.nodes.size();
    return std::span(graph.nodes).subspan(first, end - first);
  };
  stages_.resize(calls_.size() + 1);
  std::map<ir::BufferId, std::set<size_t>> users;
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    for (const ir::Node& node : nodes_of(stage)) {
      for (const ir::BufferId buffer : node.reads()) users[buffer].insert(stage);
      for (const ir::BufferId buffer : node.writes()) users[buffer].insert(stage);
    }
    if (stage == calls_.size()) continue;
    for (const auto* operand : {&calls_[stage].input, &calls_[stage].output}) {
      users[operand->buffer].insert({stage, stage + 1});
    }
  }
  // The decode loop finds its own buffers by their places among the arguments.
  for (const auto& [buffer, bytes] : inputs_) users[buffer].insert(0);

  for (const auto& [buffer, stages] : users) {
    const bool external = graph.buffers[buffer].external;
    if (!external && stages.size() == 1) continue;
    for (const size_t stage : stages) stages_[stage].arguments.push_back(buffer);
    if (external) continue;
    stages_[*stages.begin()].made.emplace_back(buffer, graph.buffers[buffer].bytes);
    stages_[*stages.rbegin()].dropped.push_back(buffer);
  }

  engine::Engine& engine = engine::Engine::of_device(device_.index());
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    const std::span<const ir::Node> nodes = nodes_of(stage);
    ir::Graph part{graph.buffers, {nodes.begin(), nodes.end()}};
    for (ir::Buffer& buffer : part.buffers) buffer.external = false;
    for (const ir::BufferId buffer : stages_[stage].arguments) part.buffers[buffer].external = true;
    if (sizes_vary) engine.prepare_other_sizes(part);
    stages_[stage].executable = with_torch_errors([&] { return engine.build(std::move(part)); });
  }
}

std::vector<c10::Storage> Recording::bind(const std::vector<at::Tensor>& arguments) const {
  TORCH_CHECK(arguments.size() + captured_.size() == inputs_.size(), "a recording got another number of arguments");
  std::vector<c10::Storage> storages(buffer_count_);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    c10::Storage& storage = storages[inputs_[i].first];
    storage = i < arguments.size() ? arguments[i].storage() : c10::Storage(captured_[i - arguments.size()].lock());
    TORCH_CHECK(storage && (i < arguments.size() || storage.nbytes() == inputs_[i].second),
                "a tensor that the recorded function used has been freed or resized");
  }
  return storages;
}

std::vector<runtime::Memory*> Recording::memory_for(const Stage& stage, const std::vector<c10::Storage>& storages) {
  std::vector<runtime::Memory*> memory;
  memory.reserve(stage.arguments.size());
  for (const ir::BufferId buffer : stage.arguments) memory.push_back(allocation_of(storages[buffer])->block.get());
  return memory;
}

void Recording::run(const std::vector<at::Tensor>& arguments) const {
  runtime::Runtime& runtime = engine::Engine::of_device(device_.index()).runtime();
  std::vector<c10::Storage> storages = bind(arguments);
  for (size_t number = 0; number < stages_.size(); ++number) {
    const Stage& stage = stages_[number];
    for (const auto& [buffer, bytes] : stage.made) storages[buffer] = new_storage(bytes, device_);
    with_torch_errors([&] { runtime.run(*stage.executable, memory_for(stage, storages)); });
    for (const ir::BufferId buffer : stage.dropped) storages[buffer] = {};
    if (number == calls_.size()) return;
    const HostCall& call = calls_[number];
    call.function(tensor_of(call.input, storages), tensor_of(call.output, storages));
  }
}

generate::Work Recording::as_work(const std::vector<at::Tensor>& arguments, std::vector<c10::Storage>& held) const {
  TORCH_CHECK(calls_.empty(), "a decode loop's step cannot call the host");
  const std::vector<c10::Storage> storages = bind(arguments);
  std::ranges::copy_if(storages, std::back_inserter(held), &c10::Storage::operator bool);
  return {engine::Engine::of_device(device_.index()).runtime(), *stages_[0].executable,
          memory_for(stages_[0], storages)};
}

at::Tensor call_on_host(HostCall::Function function, const at::Tensor& input, at::IntArrayRef sizes) {
  at::Tensor output = new_tensor(sizes, {}, input.scalar_type(), input.device());
  Trace* trace = Trace::active();
  if (trace == nullptr) {
    function(input, output);
    return output;
  }
  TORCH_CHECK(input.numel() > 0 && output.numel() > 0, "a recorded host call cannot take empty tensors");
  const auto operand = [&](const at::Tensor& tensor) {
    return HostCall::Operand{trace->buffer_of(tensor.storage()), tensor.scalar_type(), tensor.sizes().vec()};
  };
  const at::Tensor whole = input.clone(at::MemoryFormat::Contiguous);
  trace->host_calls().push_back({std::move(function), operand(whole), operand(output), trace->graph().nodes.size()});
  return output;
}

}  // namespace torchwick::backend
