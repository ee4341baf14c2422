#include "torch/capture/traced_function.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>
#include <set>

#include "torch/device/quantized.h"
#include "torch/device/storage.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

void record_call(Trace& trace, HostCall::Function function, const at::Tensor& input, const at::Tensor& output) {
  TORCH_CHECK(input.numel() > 0 && output.numel() > 0, "a recorded host call cannot take empty tensors");
  const auto operand = [&](const at::Tensor& tensor) {
    const ir::BufferId buffer = trace.buffer_of(tensor.storage());
    if (format_of(tensor) == nullptr) return HostCall::Operand{buffer, tensor.scalar_type(), tensor.sizes().vec()};
    return HostCall::Operand{buffer, at::kByte, {allocation_of(tensor.storage())->stored_bytes()}};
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

// By buffer, the stages that use it.
std::map<ir::BufferId, std::set<size_t>> users_in(const Schedule& schedule) {
  std::map<ir::BufferId, std::set<size_t>> users;
  for (size_t stage = 0; stage < schedule.stages.size(); ++stage) {
    for (const auto& [device, nodes] : schedule.stages[stage].nodes) {
      for (const ir::Node& node : nodes) {
        for (const ir::BufferId buffer : node.reads()) users[buffer].insert(stage);
        for (const ir::BufferId buffer : node.writes()) users[buffer].insert(stage);
      }
    }
    for (const HostCall& call : schedule.stages[stage].calls) {
      for (const auto* operand : {&call.input, &call.output}) users[operand->buffer].insert({stage, stage + 1});
    }
  }
  return users;
}

plan::Program::HostCall as_bytes(const HostCall& call, const Schedule& schedule,
                                 const std::map<ir::BufferId, int>& numbers) {
  const auto operand = [&](const HostCall::Operand& own) {
    const int64_t bytes = c10::multiply_integers(own.sizes) * static_cast<int64_t>(c10::elementSize(own.dtype));
    return plan::Program::Operand{numbers.at(own.buffer), schedule.devices[own.buffer], bytes};
  };
  if (!call.function) return {operand(call.input), operand(call.output)};
  return {operand(call.input), operand(call.output), [call](std::span<std::byte> input, std::span<std::byte> output) {
            call.function(at::from_blob(input.data(), call.input.sizes, call.input.dtype),
                          at::from_blob(output.data(), call.output.sizes, call.output.dtype));
          }};
}

}  // namespace

TracedFunction::TracedFunction(const std::function<void()>& function, c10::Device home) {
  Trace trace(Trace::Unknown::Capture);
  run_unless_refused(function);
  arguments_ = trace.inputs();
  for (const c10::Storage& storage : arguments_) argument_buffers_.push_back(trace.buffer_of(storage));
  schedule_ = schedule_of(trace, home);
  buffers_ = std::move(trace.graph().buffers);
}

plan::Program TracedFunction::compile(std::vector<std::string> names, const Compile& compile) const {
  plan::Program program{.arguments = std::move(names), .temporaries = {}, .stages = {}};
  program.stages.resize(schedule_.stages.size());
  std::map<ir::BufferId, int> numbers;
  for (const ir::BufferId buffer : argument_buffers_) numbers.emplace(buffer, numbers.size());

  // A temporary that outlasts a stage is an argument of the plans that use it.
  std::map<std::pair<size_t, c10::DeviceIndex>, std::vector<ir::BufferId>> externals;
  for (const auto& [buffer, stages] : users_in(schedule_)) {
    if (!buffers_[buffer].external && stages.size() == 1) continue;
    for (const size_t stage : stages) externals[{stage, schedule_.devices[buffer]}].push_back(buffer);
    if (buffers_[buffer].external) continue;
    const int number = numbers.emplace(buffer, numbers.size()).first->second;
    program.temporaries.push_back({buffers_[buffer].bytes, schedule_.devices[buffer]});
    program.stages[*stages.begin()].made.push_back(number);
    program.stages[*stages.rbegin()].dropped.push_back(number);
  }

  for (size_t number = 0; number < program.stages.size(); ++number) {
    plan::Program::Stage& stage = program.stages[number];
    for (const auto& [device, nodes] : schedule_.stages[number].nodes) {
      ir::Graph graph{buffers_, nodes};
      std::vector<int> arguments;
      for (ir::Buffer& buffer : graph.buffers) buffer.external = false;
      for (const ir::BufferId buffer : externals[{number, device}]) {
        graph.buffers[buffer].external = true;
        arguments.push_back(numbers.at(buffer));
      }
      stage.parts.push_back({device, compile(std::move(graph), device), std::move(arguments)});
    }
    for (const HostCall& call : schedule_.stages[number].calls)
      stage.calls.push_back(as_bytes(call, schedule_, numbers));
    stage.pauses = schedule_.stages[number].pauses;
  }
  return program;
}

plan::BufferType buffer_type_of(const c10::Storage& storage, ir::DType dtype) {
  const Allocation& allocation = *allocation_of(storage);
  return {dtype, std::string(allocation.format != nullptr ? allocation.format->name : ""), allocation.stored_bytes()};
}

void dry_run(const std::function<void()>& function) {
  const Trace trace(Trace::Unknown::Capture);
  run_unless_refused(function);
}

at::Tensor call_on_host(HostCall::Function function, const at::Tensor& input, at::IntArrayRef sizes) {
  at::Tensor output = new_tensor(sizes, {}, input.scalar_type(), input.device());
  if (Trace* trace = Trace::active()) {
    record_call(*trace, std::move(function), input, output);
    return output;
  }
  const at::Tensor on_host = at::empty(sizes, input.options().device(at::kCPU));
  function(input.cpu().contiguous(), on_host);
  return output.copy_(on_host);
}

at::Tensor blocks_from_host(HostCall::Function function, const at::Tensor& input, std::string_view format,
                            at::IntArrayRef sizes, at::ScalarType dtype) {
  const ir::BlockFormat& blocks = ir::block_format(format);
  const int64_t count = c10::multiply_integers(sizes);
  Trace* trace = Trace::active();
  if (trace == nullptr) {
    const at::Tensor on_host = at::empty({blocks.bytes_for(count)}, at::TensorOptions(at::kCPU).dtype(at::kByte));
    function(input.cpu().contiguous(), on_host);
    return as_quantized(on_host.to(input.device()), format, sizes, dtype);
  }
  const int64_t bytes = count * static_cast<int64_t>(c10::elementSize(dtype));
  const c10::Storage storage =
      storage_over({.bytes = bytes, .block = {}, .format = &blocks, .decoded = dtype}, input.device());
  at::Tensor output = tensor_over(storage, dtype, sizes, {}, 0);
  record_call(*trace, std::move(function), input, output);
  return output;
}

at::Tensor sent_to(c10::Device device, const at::Tensor& input) {
  at::Tensor output = new_tensor(input.sizes(), {}, input.scalar_type(), device);
  record_call(*Trace::active(), {}, input, output);
  return output;
}

void pause() {
  Trace* trace = Trace::active();
  TORCH_CHECK(trace != nullptr, "only a traced function can pause");
  trace->host_calls().push_back({.nodes_before = trace->graph().nodes.size(), .is_pause = true});
}

}  // namespace torchwick::backend
