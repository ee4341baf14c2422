#include "torch/capture/recording.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <map>
#include <set>

#include "engine/engine.h"
#include "torch/device/transfer.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

at::Tensor tensor_of(const HostCall::Operand& operand, const std::vector<c10::Storage>& storages) {
  return tensor_over(storages[operand.buffer], operand.dtype, operand.sizes, c10::contiguous_strides(operand.sizes), 0);
}

std::vector<runtime::Memory*> memory_of(const std::vector<ir::BufferId>& buffers,
                                        const std::vector<c10::Storage>& storages) {
  std::vector<runtime::Memory*> memory;
  memory.reserve(buffers.size());
  for (const ir::BufferId buffer : buffers) memory.push_back(allocation_of(storages[buffer])->block.get());
  return memory;
}

// Several calls are always copies from one device, for which the host waits once.
void make_calls(const std::vector<HostCall>& calls, const std::vector<c10::Storage>& storages) {
  std::vector<at::Tensor> inputs;
  inputs.reserve(calls.size());
  for (const HostCall& call : calls) inputs.push_back(tensor_of(call.input, storages));
  if (calls[0].function) return calls[0].function(inputs[0], tensor_of(calls[0].output, storages));
  const std::vector<at::Tensor> on_host = download_all(inputs);
  for (size_t i = 0; i < calls.size(); ++i) upload(tensor_of(calls[i].output, storages), on_host[i]);
}

void record_call(Trace& trace, HostCall::Function function, const at::Tensor& input, const at::Tensor& output) {
  TORCH_CHECK(input.numel() > 0 && output.numel() > 0, "a recorded host call cannot take empty tensors");
  const auto operand = [&](const at::Tensor& tensor) {
    return HostCall::Operand{trace.buffer_of(tensor.storage()), tensor.scalar_type(), tensor.sizes().vec()};
  };
  const at::Tensor whole = input.clone(at::MemoryFormat::Contiguous);
  trace.host_calls().push_back({std::move(function), operand(whole), operand(output), trace.graph().nodes.size()});
}

// Whatever a function does after a refusal, be it raising another error or taking another path, is not its usual work.
void run_unless_refused(const std::function<void()>& function) {
  const uint64_t refusals = NotRecordable::made;
  try {
    function();
  } catch (const std::exception&) {
    if (NotRecordable::made == refusals) throw;
  }
  if (NotRecordable::made != refusals) throw NotRecordable(std::string(NotRecordable::latest_reason));
}

}  // namespace

Recording::Recording(const std::function<void()>& function, const std::vector<at::Tensor>& arguments, bool sizes_vary,
                     const engine::Options& options)
    : device_(arguments.at(0).device()) {
  ir::Graph graph;
  Schedule schedule;
  {
    Trace trace(Trace::Unknown::Capture);
    for (const at::Tensor& argument : arguments) trace.add_input(argument.storage());
    TORCH_CHECK(trace.inputs().size() == arguments.size(), "a recording's arguments may not share memory");
    run_unless_refused(function);
    for (const c10::Storage& storage : trace.inputs()) {
      if (inputs_.size() >= arguments.size()) captured_.push_back(storage.getWeakStorageImpl());
      inputs_.emplace_back(trace.buffer_of(storage), storage.nbytes());
    }
    schedule = schedule_of(trace, device_);
    graph = std::move(trace.graph());
  }
  buffer_count_ = graph.buffers.size();
  add_stages(graph, std::move(schedule), sizes_vary, options);
}

void Recording::add_stages(const ir::Graph& graph, Schedule schedule, bool sizes_vary, const engine::Options& options) {
  stages_.resize(schedule.stages.size());
  std::map<ir::BufferId, std::set<size_t>> users;
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    for (const auto& [device, nodes] : schedule.stages[stage].nodes) {
      for (const ir::Node& node : nodes) {
        for (const ir::BufferId buffer : node.reads()) users[buffer].insert(stage);
        for (const ir::BufferId buffer : node.writes()) users[buffer].insert(stage);
      }
    }
    stages_[stage].calls = std::move(schedule.stages[stage].calls);
    for (const HostCall& call : stages_[stage].calls) {
      for (const auto* operand : {&call.input, &call.output}) users[operand->buffer].insert({stage, stage + 1});
    }
  }

  std::map<std::pair<size_t, c10::DeviceIndex>, std::vector<ir::BufferId>> arguments;
  for (const auto& [buffer, stages] : users) {
    const bool external = graph.buffers[buffer].external;
    if (!external && stages.size() == 1) continue;
    const c10::Device device(kWebGpu, schedule.devices[buffer]);
    for (const size_t stage : stages) arguments[{stage, device.index()}].push_back(buffer);
    if (external) continue;
    stages_[*stages.begin()].made.push_back({buffer, graph.buffers[buffer].bytes, device});
    stages_[*stages.rbegin()].dropped.push_back(buffer);
  }

  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    for (auto& [device, nodes] : schedule.stages[stage].nodes) {
      ir::Graph part{graph.buffers, std::move(nodes)};
      for (ir::Buffer& buffer : part.buffers) buffer.external = false;
      for (const ir::BufferId buffer : arguments[{stage, device}]) part.buffers[buffer].external = true;
      engine::Engine& engine = engine::Engine::of_device(device);
      if (sizes_vary) engine.prepare_other_sizes(part, options);
      stages_[stage].parts.push_back(
          {.device = c10::Device(kWebGpu, device),
           .executable = with_torch_errors([&] { return engine.build(std::move(part), options); }),
           .arguments = std::move(arguments[{stage, device}])});
    }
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

void Recording::run(const std::vector<at::Tensor>& arguments, runtime::Submit when) const {
  run_stages(bind(arguments), when);
}

void Recording::run_stages(std::vector<c10::Storage> storages, runtime::Submit when) const {
  for (const Stage& stage : stages_) {
    for (const auto& [buffer, bytes, device] : stage.made) storages[buffer] = new_storage(bytes, device);
    for (const Part& part : stage.parts) {
      runtime::Runtime& runtime = engine::Engine::of_device(part.device.index()).runtime();
      with_torch_errors([&] { runtime.run(*part.executable, memory_of(part.arguments, storages), when); });
    }
    for (const ir::BufferId buffer : stage.dropped) storages[buffer] = {};
    if (!stage.calls.empty()) make_calls(stage.calls, storages);
  }
}

generate::Work Recording::as_work(const std::vector<at::Tensor>& arguments) const {
  const std::vector<c10::Storage> storages = bind(arguments);
  runtime::Runtime& runtime = engine::Engine::of_device(device_.index()).runtime();
  generate::Work work{runtime, {}, {}};
  for (const at::Tensor& each : arguments) work.arguments.push_back(allocation_of(each.storage())->block.get());
  const std::vector<Part>& parts = stages_[0].parts;
  if (stages_.size() == 1 && parts.size() == 1 && parts[0].device == device_) {
    work.run = [&runtime, &part = parts[0], storages, memory = memory_of(parts[0].arguments, storages)](auto when) {
      runtime.run(*part.executable, memory, when);
    };
  } else {
    // A device is idle while another works, so each stage starts as early as it can.
    work.run = [this, storages](runtime::Submit /*when*/) { run_stages(storages, runtime::Submit::Early); };
  }
  return work;
}

void dry_run(const std::function<void()>& function) {
  const Trace trace(Trace::Unknown::Capture);
  run_unless_refused(function);
}

at::Tensor call_on_host(HostCall::Function function, const at::Tensor& input, at::IntArrayRef sizes) {
  at::Tensor output = new_tensor(sizes, {}, input.scalar_type(), input.device());
  if (Trace* trace = Trace::active()) {
    record_call(*trace, std::move(function), input, output);
  } else {
    function(input, output);
  }
  return output;
}

at::Tensor sent_to(c10::Device device, const at::Tensor& input) {
  at::Tensor output = new_tensor(input.sizes(), {}, input.scalar_type(), device);
  record_call(*Trace::active(), {}, input, output);
  return output;
}

}  // namespace torchwick::backend
