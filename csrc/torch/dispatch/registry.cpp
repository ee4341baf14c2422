#include "torch/dispatch/registry.h"

#include <ATen/core/dispatch/Dispatcher.h>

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

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(Registry::Body body, const c10::FunctionSchema& schema)
      : body_(std::move(body)),
        form_(form_of(schema)),
        argument_count_(schema.arguments().size()),
        output_count_(schema.returns().size()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    Call call{std::span(*stack).last(argument_count_), form_, output_count_};
    try {
      with_torch_errors([&] {
        body_(call);
        call.run();
      });
    } catch (const Unsupported& reason) {
      return run_on_cpu(op, *stack, reason.what());
    }
    torch::jit::drop(*stack, argument_count_);
    for (size_t i = 0; i < output_count_; ++i) stack->emplace_back(call.output(i));
  }

 private:
  Registry::Body body_;
  Form form_;
  size_t argument_count_;
  size_t output_count_;
};

}  // namespace

Registry::Registry() : library_(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__) {
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames())
    overloads_.emplace(family_of(op.name), op);
}

void Registry::define_boxed(const std::string& name, const Body& body) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string base = "aten::" + name.substr(0, dot);
  const std::string overload = name.substr(std::min(dot + 1, name.size()));
  const c10::FunctionSchema& named = dispatcher.findSchemaOrThrow(base.c_str(), overload.c_str()).schema();

  const auto [first, last] = overloads_.equal_range(family_of(base));
  for (auto entry = first; entry != last; ++entry) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(entry->second);
    if (!op || op->schema().returns().size() != named.returns().size()) continue;
    // A kernel for a composite op would hide it from autograd.
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) continue;
    const bool sibling = form_of(named) == Form::Functional && input_types(op->schema()) == input_types(named) &&
                         (form_of(op->schema()) == Form::InPlace || form_of(op->schema()) == Form::Out);
    if (&op->schema() != &named && !sibling) continue;
    library_.impl(toString(entry->second).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(body, op->schema())));
  }
}

}  // namespace torchwick::backend
