#include "torch/capture/instructions.h"

#include <ATen/ScalarOps.h>

#include <span>

#include "torch/errors.h"

namespace torchwick::backend {
namespace {

using Values = std::vector<c10::IValue>;

c10::IValue resolve(const Operand& operand, const Values& values) {
  const auto* reference = std::get_if<Reference>(&operand.content);
  if (reference == nullptr) return std::get<c10::IValue>(operand.content);
  const c10::IValue& value = values[reference->value];
  if (!reference->item) return value;
  return value.isTuple() ? value.toTupleRef().elements()[*reference->item] : value.toListRef()[*reference->item];
}

// FX leaves numbers where a schema wants tensors, integers for floats and one integer for a list.
c10::IValue convert(const Operand& operand, const c10::Type& type, const Values& values) {
  const auto* items = std::get_if<std::vector<Operand>>(&operand.content);
  c10::IValue value = items == nullptr ? resolve(operand, values) : c10::IValue();
  if (items == nullptr && value.isNone() && type.kind() == c10::TypeKind::TensorType) return at::Tensor();
  if (items == nullptr && (value.isNone() || value.isList())) return value;

  switch (type.kind()) {
    case c10::TypeKind::OptionalType: return convert(operand, *type.containedType(0), values);
    case c10::TypeKind::TensorType:
      return value.isTensor() ? value : at::native::wrapped_scalar_tensor(value.toScalar());
    case c10::TypeKind::FloatType: return value.toScalar().toDouble();
    case c10::TypeKind::ListType: {
      const c10::TypePtr& item_type = type.containedType(0);
      c10::impl::GenericList list(item_type);
      for (const Operand& item : items != nullptr ? std::span(*items) : std::span(&operand, 1)) {
        list.push_back(convert(item, *item_type, values));
      }
      return list;
    }
    default: return value;
  }
}

c10::IValue execute(const Instruction& instruction, const Values& values) {
  Values stack;
  const auto* op = std::get_if<c10::OperatorHandle>(&instruction.target);
  if (op == nullptr) {
    for (const std::optional<Operand>& argument : instruction.arguments)
      stack.push_back(resolve(argument.value(), values));
    return std::get<Instruction::Function>(instruction.target)(stack);
  }

  const std::vector<c10::Argument>& parameters = op->schema().arguments();
  stack.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::optional<Operand>& argument = instruction.arguments.at(i);
    stack.push_back(argument ? convert(*argument, *parameters[i].type(), values)
                             : parameters[i].default_value().value());
  }
  op->callBoxed(stack);
  return stack.size() == 1 ? std::move(stack[0]) : c10::ivalue::Tuple::create(std::move(stack));
}

}  // namespace

Values interpret(const std::vector<Instruction>& instructions, Values inputs, const std::vector<Operand>& outputs) {
  Values values = std::move(inputs);
  values.reserve(values.size() + instructions.size());
  for (size_t i = 0; i < instructions.size(); ++i) {
    const uint64_t refusals = NotRecordable::made;
    try {
      values.push_back(execute(instructions[i], values));
    } catch (const std::exception&) {
      if (NotRecordable::made == refusals) throw;
      throw UncompiledInstruction(i);
    }
  }
  Values results;
  results.reserve(outputs.size());
  for (const Operand& output : outputs) results.push_back(resolve(output, values));
  return results;
}

}  // namespace torchwick::backend
