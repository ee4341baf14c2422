#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/host.h"
#include "base/lru_cache.h"
#include "torch/capture/instructions.h"
#include "torch/device/storage.h"

namespace torchwick::backend {

// A program for inputs of one layout: its plan, and how to rebuild the outputs around it.
struct Specialization {
  struct Output {
    // Set for a tensor on the device: its storage, by position among the plan's arguments.
    std::optional<size_t> storage;
    // Set for an input that is returned as it is.
    std::optional<size_t> input;
    // Any other value. For a tensor, a stand-in that has its layout.
    c10::IValue value;
  };

  std::optional<c10::Device> device;
  std::shared_ptr<const runtime::Executable> executable;
  // The plan's arguments are the storages of these inputs, and then new ones of these sizes.
  std::vector<size_t> input_storages;
  std::vector<int64_t> new_storages;
  std::vector<Output> outputs;
  // How many random numbers it draws, and the argument that says which.
  int64_t draws = 0;
  std::optional<size_t> random_stream;

  std::vector<c10::IValue> run(const std::vector<c10::IValue>& inputs) const;
};

// A straight run of ATen ops whose sizes may be symbolic. Each new input layout replays it under a trace, so every op
// that the device has compiles without being defined twice.
class Program {
 public:
  Program(std::vector<Instruction> instructions, std::vector<Operand> outputs, bool sizes_vary);

  // Throws UncompiledInstruction, having changed nothing, if an op needs real data.
  std::vector<c10::IValue> run(const std::vector<c10::IValue>& inputs) { return specialize(inputs)->run(inputs); }
  std::shared_ptr<const Specialization> specialize(const std::vector<c10::IValue>& inputs);

 private:
  Specialization build(const std::vector<c10::IValue>& inputs);

  std::vector<Instruction> instructions_;
  std::vector<Operand> outputs_;
  bool other_sizes_pending_;
  Mutex mutex_;
  LruCache<std::shared_ptr<const Specialization>> specializations_{128};
};

}  // namespace torchwick::backend
