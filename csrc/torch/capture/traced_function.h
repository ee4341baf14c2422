#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "engine/engine.h"
#include "runtime/instance.h"
#include "torch/capture/schedule.h"
#include "torch/capture/trace.h"

namespace torchwick::backend {

// The ops that a function ran. Its results are whatever it wrote to tensors that already existed.
class TracedFunction {
 public:
  using Compile = std::function<plan::Plan(ir::Graph graph, c10::DeviceIndex device)>;

  // Nodes that are tied to no tensor go to `home`.
  TracedFunction(const std::function<void()>& function, c10::Device home);

  // The memory that it used and that existed before it.
  const std::vector<c10::Storage>& arguments() const { return arguments_; }
  bool is_one_plan() const { return schedule_.stages.size() == 1 && schedule_.stages[0].nodes.size() <= 1; }
  // `names` are those of the arguments.
  plan::Program compile(std::vector<std::string> names, const Compile& compile) const;

 private:
  std::vector<ir::Buffer> buffers_;
  Schedule schedule_;
  std::vector<c10::Storage> arguments_;
  std::vector<ir::BufferId> argument_buffers_;
};

// A storage has no dtype of its own.
plan::BufferType buffer_type_of(const c10::Storage& storage, ir::DType dtype = ir::DType::U8);

// Traces `function`, and neither compiles nor runs what it did.
void dry_run(const std::function<void()>& function);

// Has `function` fill a CPU tensor of `sizes` from a CPU copy of `input`. Under a trace, that happens in each run.
at::Tensor call_on_host(HostCall::Function function, const at::Tensor& input, at::IntArrayRef sizes);
// As that, for a quantised tensor. `function` fills its bytes, in the device's order.
at::Tensor blocks_from_host(HostCall::Function function, const at::Tensor& input, std::string_view format,
                            at::IntArrayRef sizes, at::ScalarType dtype);
// Under a trace: a copy on another device, which each run makes through the host.
at::Tensor sent_to(c10::Device device, const at::Tensor& input);
// Under a trace: each run stops here, until its caller resumes it.
void pause();

}  // namespace torchwick::backend
