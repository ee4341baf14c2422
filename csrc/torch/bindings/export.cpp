#include "torch/bindings/export.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "engine/engine.h"
#include "engine/targets.h"
#include "torch/capture/traced_function.h"
#include "torch/device/quantized.h"

namespace torchwick::backend {
namespace {

// Memory that a graph uses, and that existed before it.
struct ExternalMemory {
  // As `data_ptr` gives it for the storage.
  uintptr_t address;
  // As kernels see them, so quantised weights are blocks.
  at::Tensor bytes;
  std::optional<std::string_view> block_format;
};

ExternalMemory external_memory(const c10::Storage& storage) {
  const Allocation& allocation = *allocation_of(storage);
  const at::Tensor whole = tensor_over(storage, allocation.decoded, {allocation.count()}, {}, 0);
  const auto address = reinterpret_cast<uintptr_t>(storage.data());
  if (allocation.format == nullptr) return {address, whole, std::nullopt};
  return {address, groups_of(whole), allocation.format->name};
}

// Compiles a function for an adapter that is elsewhere, and adds it to the module as one plan.
void add_to_module(plan::Module& module, const std::string& name, const TracedFunction& traced,
                   const std::vector<std::string>& arguments, const Capabilities& capabilities,
                   const std::string& profile, const engine::Options& options) {
  plan::Program program = traced.compile(arguments, [&](ir::Graph graph, c10::DeviceIndex /*device*/) {
    return engine::compile_for(std::move(graph), capabilities, profile, options);
  });
  for (size_t i = 0; i < arguments.size(); ++i) module.declare(arguments[i], {buffer_type_of(traced.arguments()[i])});
  module.programs[name] = std::make_shared<const plan::Program>(std::move(program));
}

// By name: each plan, with the names of its arguments.
auto plans_of(const plan::Module& module) {
  std::map<std::string, std::pair<plan::Plan, std::vector<std::string>>> plans;
  for (const auto& [name, program] : module.programs) {
    auto& [plan, arguments] = plans[name];
    for (const plan::Program::Part& part : program->stages[0].parts) {
      plan = part.plan;
      for (const int buffer : part.buffers) arguments.push_back(program->arguments[buffer]);
    }
  }
  return plans;
}

std::unique_ptr<TracedFunction> trace_for_export(const std::function<void()>& function, c10::Device device) {
  auto traced = std::make_unique<TracedFunction>(function, device);
  TORCH_CHECK(traced->is_one_plan(),
              "cannot export a model that uses several devices; move it to one with .to(\"webgpu:0\")");
  return traced;
}

template <class Type>
py::class_<Type> export_class(py::module_& module, const char* name) {
  return {module, name, py::module_local()};
}

void bind_plans(py::module_& module) {
  module.attr("FAULT_BUFFER") = plan::kFaultBuffer;
  module.attr("GRID_WIDTH") = plan::kGridWidth;
  module.attr("PROBE_BYTES") = engine::probe_bytes();
  export_class<plan::Binding>(module, "Binding")
      .def_readonly("buffer", &plan::Binding::buffer)
      .def_readonly("offset", &plan::Binding::offset)
      .def_readonly("bytes", &plan::Binding::bytes);
  export_class<plan::Dispatch>(module, "Dispatch")
      .def_property_readonly("name", [](const plan::Dispatch& dispatch) { return dispatch.shader->name; })
      .def_property_readonly("source", [](const plan::Dispatch& dispatch) { return dispatch.shader->source; })
      .def_property_readonly("writable", [](const plan::Dispatch& dispatch) { return dispatch.shader->writable; })
      .def_readonly("bindings", &plan::Dispatch::bindings)
      .def_readonly("parameters", &plan::Dispatch::parameters)
      .def_readonly("workgroups", &plan::Dispatch::workgroups)
      .def_readonly("work", &plan::Dispatch::work)
      .def_readonly("may_do_far_less", &plan::Dispatch::may_do_far_less);
  export_class<plan::Plan>(module, "Plan")
      .def_readonly("scratch_bytes", &plan::Plan::scratch_bytes)
      .def_readonly("dispatches", &plan::Plan::dispatches);
}

}  // namespace

void bind_export(py::module_& module) {
  bind_plans(module);
  export_class<Capabilities>(module, "Capabilities")
      .def(py::init())
      .def_readwrite("max_buffer_bytes", &Capabilities::max_buffer_bytes)
      .def_readwrite("max_binding_bytes", &Capabilities::max_binding_bytes)
      .def_readwrite("max_storage_buffers", &Capabilities::max_storage_buffers)
      .def_readwrite("max_workgroup_bytes", &Capabilities::max_workgroup_bytes)
      .def_readwrite("min_subgroup_size", &Capabilities::min_subgroup_size)
      .def_readwrite("has_byte_products", &Capabilities::has_byte_products)
      .def_readwrite("has_exact_halves", &Capabilities::has_exact_halves)
      .def_readwrite("has_ieee_math", &Capabilities::has_ieee_math)
      .def("probe", &engine::probe_for);
  export_class<ExternalMemory>(module, "ExternalMemory")
      .def_readonly("address", &ExternalMemory::address)
      .def_readonly("bytes", &ExternalMemory::bytes)
      .def_readonly("block_format", &ExternalMemory::block_format);
  export_class<TracedFunction>(module, "TracedFunction")
      .def(py::init(&trace_for_export))
      .def_property_readonly("arguments", [](const TracedFunction& traced) {
        std::vector<ExternalMemory> arguments;
        std::ranges::transform(traced.arguments(), std::back_inserter(arguments), external_memory);
        return arguments;
      });
  export_class<plan::Module>(module, "ExportedModule")
      .def(py::init())
      .def("add", &add_to_module, py::call_guard<py::gil_scoped_release>())
      .def("plans", &plans_of);
}

}  // namespace torchwick::backend
