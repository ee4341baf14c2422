#include "torch/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

#include <set>

#include "base/settings.h"
#include "runtime/counters.h"
#include "torch/capture/trace.h"
#include "torch/device/generator.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

bool is_first_time(const std::string& name) {
  static std::mutex mutex;
  static auto* seen = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return seen->insert(name).second;
}

// TORCH_WARN only reaches Python's filters from torch's own bindings, and not from `torch.ops`.
void warn(const std::string& message) {
  const pybind11::gil_scoped_acquire python;
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) != 0) throw pybind11::error_already_set();
}

// Copying everything to the CPU would otherwise hide a mix of devices.
c10::Device common_device(c10::ArrayRef<c10::IValue> arguments) {
  c10::Device device(kWebGpu, current_device());
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (on_webgpu(tensor)) device = tensor.device();
    TORCH_CHECK(on_webgpu(tensor) || tensor.dim() == 0,
                "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                tensor.device(), "!");
  }
  return device;
}

// A random op then still follows the device's seed.
void swap_in_cpu_generator(const c10::FunctionSchema& schema, torch::jit::Stack& stack, c10::Device device) {
  const std::optional<int> index = schema.argumentIndexWithName("generator");
  if (!index) return;
  c10::IValue& generator = torch::jit::peek(stack, *index, schema.arguments().size());
  const RandomStream stream = reserve_random(generator.toOptional<at::Generator>(), device, 1);
  generator = at::detail::createCPUGenerator(c10::get_hash(stream.seed, stream.offset));
}

// Some of the CPU's kernels ignore the strides of an `out=` tensor, so they get a contiguous one.
void run_with_contiguous_outputs(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins;
  for (size_t i = 0; i < parameters.size(); ++i) {
    c10::IValue& value = torch::jit::peek(stack, i, parameters.size());
    if (!parameters[i].is_out() || !value.isTensor() || value.toTensor().is_contiguous()) continue;
    value = stand_ins.emplace_back(value.toTensor(), value.toTensor().contiguous()).second;
  }
  at::native::cpu_fallback(op, &stack, true);
  for (const auto& [output, stand_in] : stand_ins) {
    at::native::resize_output(output, stand_in.sizes());
    output.copy_(stand_in);
    for (c10::IValue& value : stack) {
      if (value.isTensor() && value.toTensor().is_same(stand_in)) value = output;
    }
  }
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) { run_on_cpu(op, *stack, ""); }

}  // namespace

void count_fallback(const std::string& op, std::string_view reason) {
  const std::string missing = fmt::format("{} has no kernel on webgpu{}{}", op, reason.empty() ? "" : " ", reason);
  if (Trace::active() != nullptr) throw NotRecordable(missing);
  TORCH_CHECK_NOT_IMPLEMENTED(!environment_flag("TORCHWICK_STRICT"), missing,
                              ", and TORCHWICK_STRICT=1 forbids running it on the CPU");
  if (is_first_time(op)) warn(missing + ", so it runs on the CPU");
  ++runtime::counters().cpu_fallbacks;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack, std::string_view reason) {
  const c10::FunctionSchema& schema = op.schema();
  // Indexing alone allows indices on the CPU, and takes those as a list.
  const c10::Device device = Trace::active() != nullptr
                                 ? c10::Device(kWebGpu)
                                 : common_device(torch::jit::last(stack, schema.arguments().size()));
  count_fallback(schema.name(), reason);
  swap_in_cpu_generator(schema, stack, device);
  run_with_contiguous_outputs(op, stack);
}

void register_cpu_fallback() {
  auto* any = new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  any->fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  // Its kernel for every device refuses all but torch's own.
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  aten->impl("mode.values", torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace torchwick::backend
