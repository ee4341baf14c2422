#include "torch/dispatch/registry.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "torch/dispatch/fallback.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

Form form_of(const c10::FunctionSchema& schema) {
  if (schema.arguments().back().is_out()) return Form::Out;
  if (!schema.is_mutable()) return Form::Functional;
  return !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr ? Form::InPlace : Form::Mutating;
}

std::vector<std::string> input_types(const c10::FunctionSchema& schema) {
  std::vector<std::string> types;
  for (const c10::Argument& argument : schema.arguments()) {
    if (!argument.is_out()) types.push_back(argument.type()->str());
  }
  return types;
}

std::string family_of(const std::string& name) {
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

bool is_complex(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().is_complex();
  return value.isComplexDouble() || (value.isTensorList() && std::ranges::any_of(value.toListRef(), is_complex));
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(std::shared_ptr<const Registry::Bodies> bodies, Form form) : bodies_(std::move(bodies)), form_(form) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    const size_t argument_count = op.schema().arguments().size();
    const size_t output_count = op.schema().returns().size();
    Call call{std::span(*stack).last(argument_count), form_, output_count};
    const bool takes_complex = bodies_->complex && std::ranges::any_of(call.arguments(), is_complex);
    try {
      with_torch_errors([&] {
        (takes_complex ? bodies_->complex : bodies_->real)(call);
        call.run();
      });
    } catch (const Unsupported& reason) {
      return run_on_cpu(op, *stack, reason.what());
    }
    torch::jit::drop(*stack, argument_count);
    for (size_t i = 0; i < output_count; ++i) stack->emplace_back(call.output(i));
  }

 private:
  std::shared_ptr<const Registry::Bodies> bodies_;
  Form form_;
};

torch::CppFunction kernel_of(std::shared_ptr<const Registry::Bodies> bodies, Form form) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(bodies), form));
}

}  // namespace

Registry::Registry() : library_(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__) {
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames())
    overloads_.emplace(family_of(op.name), op);
}

const c10::FunctionSchema& Registry::schema_of(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string base = "aten::" + name.substr(0, dot);
  const std::string overload = name.substr(std::min(dot + 1, name.size()));
  return c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), overload.c_str()).schema();
}

void Registry::define_in(torch::Library& library, const char* name, const Body& body) {
  library.impl(name, kernel_of(std::make_shared<Bodies>(Bodies{body}), Form::Functional));
}

void Registry::define_boxed(const std::string& name, const Body& body) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::FunctionSchema& named = schema_of(name);
  const std::shared_ptr<Bodies>& bodies = bodies_[name] = std::make_shared<Bodies>(Bodies{body});

  const auto [first, last] = overloads_.equal_range(family_of(named.name()));
  for (auto entry = first; entry != last; ++entry) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(entry->second);
    if (!op || op->schema().returns().size() != named.returns().size()) continue;
    // A kernel for a composite op would hide it from autograd.
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) continue;
    const bool sibling = form_of(named) == Form::Functional && input_types(op->schema()) == input_types(named) &&
                         (form_of(op->schema()) == Form::InPlace || form_of(op->schema()) == Form::Out);
    if (&op->schema() != &named && !sibling) continue;
    library_.impl(toString(entry->second).c_str(), kernel_of(bodies, form_of(op->schema())));
  }
}

}  // namespace torchwick::backend
