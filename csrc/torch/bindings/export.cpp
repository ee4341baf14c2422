#include "torch/bindings/export.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "engine/engine.h"
#include "engine/targets.h"
#include "torch/capture/trace.h"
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

// What a function did. As with a recording, its results are whatever it wrote to tensors that already existed.
struct TracedGraph {
  explicit TracedGraph(const std::function<void()>& function) {
    std::vector<c10::Storage> storages;
    {
      Trace trace(Trace::Unknown::Capture);
      function();
      const auto is_elsewhere = [&](const auto& entry) { return entry.second != trace.device(); };
      TORCH_CHECK(trace.host_calls().empty() && std::ranges::none_of(trace.devices(), is_elsewhere),
                  "cannot export a model that uses several devices; move it to one with .to(\"webgpu:0\")");
      storages = trace.inputs();
      graph = std::move(trace.graph());
    }
    std::ranges::transform(storages, std::back_inserter(arguments), external_memory);
  }

  ir::Graph graph;
  // In the order of its plans' arguments.
  std::vector<ExternalMemory> arguments;
};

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
  export_class<TracedGraph>(module, "TracedGraph")
      .def(py::init<const std::function<void()>&>())
      .def_readonly("arguments", &TracedGraph::arguments)
      .def(
          "compile",
          [](const TracedGraph& traced, const Capabilities& capabilities, const std::string& profile,
             const engine::Options& options) {
            return engine::compile_for(traced.graph, capabilities, profile, options);
          },
          py::call_guard<py::gil_scoped_release>());
}

}  // namespace torchwick::backend
