#include "torch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include <set>

#include "base/settings.h"
#include "runtime/counters.h"
#include "torch/errors.h"
#include "torch/generator.h"
#include "torch/trace.h"

namespace torchwick::backend {
namespace {

bool is_first_time(const std::string& name) {
  static std::mutex mutex;
  static auto* seen = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return seen->insert(name).second;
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

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) { run_on_cpu(op, *stack, ""); }

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack, std::string_view reason) {
  if (Trace::active() != nullptr) throw NotRecordable();
  const c10::FunctionSchema& schema = op.schema();
  // Indexing alone allows indices on the CPU, and takes those as a list.
  const c10::Device device = common_device(torch::jit::last(stack, schema.arguments().size()));

  const std::string missing =
      fmt::format("{} has no kernel on webgpu{}{}", schema.name(), reason.empty() ? "" : " ", reason);
  TORCH_CHECK_NOT_IMPLEMENTED(!environment_flag("TORCHWICK_STRICT"), missing,
                              ", and TORCHWICK_STRICT=1 forbids running it on the CPU");
  if (is_first_time(schema.name())) {
    TORCH_WARN(missing, ", so it runs on the CPU");
  }
  ++runtime::counters().cpu_fallbacks;

  swap_in_cpu_generator(schema, stack, device);
  at::native::cpu_fallback(op, &stack, true);
}

void register_cpu_fallback() {
  auto* any = new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  any->fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace torchwick::backend
