#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "base/error.h"

namespace torchwick::backend {

// Values are numbered with the inputs first, and then one for each instruction.
struct Reference {
  size_t value;
  // Picks from an op's several results.
  std::optional<size_t> item;
};

struct Operand {
  std::variant<c10::IValue, Reference, std::vector<Operand>> content;
};

struct Instruction {
  // Arithmetic on sizes.
  using Function = std::function<c10::IValue(const std::vector<c10::IValue>&)>;

  std::variant<Function, c10::OperatorHandle> target;
  // In the schema's order; an absent one takes its default.
  std::vector<std::optional<Operand>> arguments;
};

struct UncompiledInstruction : Error {
  explicit UncompiledInstruction(size_t instruction) : Error(std::to_string(instruction)) {}
};

std::vector<c10::IValue> interpret(const std::vector<Instruction>& instructions, std::vector<c10::IValue> inputs,
                                   const std::vector<Operand>& outputs);

}  // namespace torchwick::backend
