#include "torch/capture/program.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "engine/engine.h"
#include "torch/capture/trace.h"
#include "torch/device/generator.h"
#include "torch/device/quantized.h"
#include "torch/device/transfer.h"
#include "torch/dispatch/recorder.h"
#include "torch/errors.h"
#include "torch/ops/gradient_scaling.h"

namespace torchwick::backend {
namespace {

bool is_device_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && on_webgpu(value.toTensor());
}

void add_number(const at::Scalar& number, Key& key) {
  key.add(number.type());
  if (number.isIntegral(true)) return key.add(number.toLong());
  const c10::complex<double> parts = number.toComplexDouble();
  key.add(std::bit_cast<int64_t>(parts.real()), std::bit_cast<int64_t>(parts.imag()));
}

// All that a trace can learn from the inputs.
Key key_of(const std::vector<c10::IValue>& inputs) {
  Key key;
  key.add(may_round_matmuls(), is_backward_pass());
  ska::flat_hash_map<const c10::StorageImpl*, size_t> first_user(2 * inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].isTensor()) {
      inputs[i].isNone() ? key.add(-1) : add_number(inputs[i].toScalar(), key);
      continue;
    }
    const at::Tensor& tensor = inputs[i].toTensor();
    key.add(tensor.device().type(), tensor.device().index(), tensor.scalar_type(), tensor.dim(),
            tensor.storage_offset(), tensor.storage().nbytes(),
            first_user.emplace(tensor.storage().unsafeGetStorageImpl(), i).first->second, tensor.is_conj(),
            tensor.is_neg(), reinterpret_cast<intptr_t>(format_of(tensor)));
    for (int64_t d = 0; d < tensor.dim(); ++d) key.add(tensor.sizes()[d], tensor.strides()[d]);
    if (tensor.is_cpu() && tensor.numel() == 1) add_number(tensor.item(), key);
  }
  return key;
}

// Marks the buffers of new outputs as external, and says where each output will be found.
void describe_outputs(const std::vector<c10::IValue>& outputs, const std::vector<c10::IValue>& inputs, Trace& trace,
                      Specialization& made) {
  std::vector<ir::Buffer>& buffers = trace.graph().buffers;
  const auto buffer_of = [&](const c10::IValue& value) -> std::optional<ir::BufferId> {
    const Allocation* allocation = is_device_tensor(value) ? allocation_of(value.toTensor().storage()) : nullptr;
    return allocation != nullptr ? std::optional(trace.buffer_of(value.toTensor().storage())) : std::nullopt;
  };
  for (const c10::IValue& output : outputs) {
    if (const auto buffer = buffer_of(output)) buffers[*buffer].external = true;
  }
  const std::optional<ir::BufferId> stream = buffer_of(trace.draws().stream);
  if (stream) buffers[*stream].external = true;

  std::vector<size_t> argument_numbers(buffers.size());
  for (size_t id = 0, count = 0; id < buffers.size(); ++id) {
    if (!buffers[id].external) continue;
    if (count >= made.input_storages.size()) made.new_storages.push_back(buffers[id].bytes);
    argument_numbers[id] = count++;
  }
  made.draws = trace.draws().count;
  if (stream) made.random_stream = argument_numbers[*stream];

  for (const c10::IValue& value : outputs) {
    Specialization::Output& output = made.outputs.emplace_back();
    const auto input =
        std::ranges::find_if(inputs, [&](auto& other) { return value.isTensor() && other.isSameIdentity(value); });
    if (input != inputs.end()) {
      output.input = input - inputs.begin();
    } else if (is_device_tensor(value)) {
      const at::Tensor& tensor = value.toTensor();
      if (const auto buffer = buffer_of(value)) output.storage = argument_numbers[*buffer];
      const at::Tensor stand_in = tensor_over(new_storage(0, tensor.device()), tensor.scalar_type(), tensor.sizes(),
                                              tensor.strides(), tensor.storage_offset());
      stand_in._set_conj(tensor.is_conj());
      stand_in._set_neg(tensor.is_neg());
      output.value = stand_in;
    } else {
      output.value = value;
    }
  }
}

}  // namespace

std::vector<c10::IValue> Specialization::run(const std::vector<c10::IValue>& inputs) const {
  std::vector<c10::Storage> storages;
  storages.reserve(input_storages.size() + new_storages.size());
  for (const size_t input : input_storages) storages.push_back(inputs[input].toTensor().storage());

  if (device) {
    for (const int64_t bytes : new_storages) storages.push_back(new_storage(bytes, *device));
    if (random_stream) {
      RandomStream stream = reserve_random({}, *device, draws);
      upload(tensor_over(storages[*random_stream], at::kLong, {2}, {1}, 0), at::from_blob(&stream, {2}, at::kLong));
    }
    std::vector<runtime::Memory*> arguments;
    arguments.reserve(storages.size());
    for (const c10::Storage& storage : storages) arguments.push_back(allocation_of(storage)->block.get());
    runtime::Runtime& runtime = engine::Engine::of_device(device->index()).runtime();
    with_torch_errors([&] { runtime.run(*executable, arguments); });
    runtime.flush();
  }

  std::vector<c10::IValue> results;
  results.reserve(outputs.size());
  for (const Output& output : outputs) {
    if (!is_device_tensor(output.value)) {
      results.push_back(output.input ? inputs[*output.input] : output.value);
      continue;
    }
    const at::Tensor& layout = output.value.toTensor();
    const at::Tensor tensor =
        tensor_over(output.storage ? storages[*output.storage] : new_storage(0, layout.device()), layout.scalar_type(),
                    layout.sizes(), layout.strides(), layout.storage_offset());
    if (layout.is_conj()) tensor._set_conj(true);
    if (layout.is_neg()) tensor._set_neg(true);
    results.emplace_back(tensor);
  }
  return results;
}

Program::Program(std::vector<Instruction> instructions, std::vector<Operand> outputs, bool sizes_vary)
    : instructions_(std::move(instructions)), outputs_(std::move(outputs)), other_sizes_pending_(sizes_vary) {}

std::shared_ptr<const Specialization> Program::specialize(const std::vector<c10::IValue>& inputs) {
  if (Trace::active() != nullptr) throw NotRecordable("it runs a graph that torch.compile made");
  const Key key = key_of(inputs);
  const std::lock_guard lock(mutex_);
  return specializations_.find_or_make(key.bytes(),
                                       [&] { return std::make_shared<const Specialization>(build(inputs)); });
}

Specialization Program::build(const std::vector<c10::IValue>& inputs) {
  Specialization made;
  ir::Graph graph;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    // A Python dispatch mode would see tensors that have no memory.
    const c10::impl::ExcludeDispatchKeyGuard below_modes(c10::python_ks);
    Trace trace(Trace::Unknown::Refuse);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Allocation* allocation =
          is_device_tensor(inputs[i]) ? allocation_of(inputs[i].toTensor().storage()) : nullptr;
      if (allocation == nullptr) continue;
      const ir::BufferId buffer = trace.add_input(inputs[i].toTensor().storage());
      if (std::cmp_equal(buffer, made.input_storages.size())) made.input_storages.push_back(i);
    }
    describe_outputs(interpret(instructions_, inputs, outputs_), inputs, trace, made);
    made.device = trace.device();
    graph = std::move(trace.graph());
  }
  if (!made.device) return made;

  engine::Engine& engine = engine::Engine::of_device(made.device->index());
  if (std::exchange(other_sizes_pending_, false)) engine.prepare_other_sizes(graph);
  made.executable = with_torch_errors([&] { return engine.build(std::move(graph)); });
  return made;
}

}  // namespace torchwick::backend
