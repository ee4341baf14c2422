#include "torch/bindings/modules.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/capture/traced_module.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

std::vector<std::string> programs_of(const TracedModule& module) {
  std::vector<std::string> names;
  for (const auto& [name, program] : module.loaded()->contents().programs) names.push_back(name);
  return names;
}

}  // namespace

void bind_modules(py::module_& module) {
  py::class_<engine::Options>(module, "CompileOptions", py::module_local())
      .def(py::init<bool, bool, bool>(), py::kw_only(), py::arg("exact_shapes") = false,
           py::arg("rounds_activations") = false, py::arg("has_one_size") = false);
  module.attr("PREFILL") = engine::kPrefill;
  module.attr("DECODE") = engine::kDecode;
  py::class_<TracedModule, std::shared_ptr<TracedModule>>(module, "Module", py::module_local())
      .def(py::init<const std::map<std::string, at::Tensor>&, std::string_view>(), py::arg("named"),
           py::arg("saved") = "")
      .def("save", [](TracedModule& self,
                      const std::map<std::string, plan::Source>& sources) { return py::bytes(self.save(sources)); })
      .def("weights",
           [](const TracedModule& self) {
             std::vector<std::string> names;
             for (const auto& [name, buffer] : self.loaded()->contents().buffers) {
               if (buffer.is_weight) names.push_back(name);
             }
             return names;
           })
      .def("programs", &programs_of)
      .def(
          "build_shaders", [](const TracedModule& self) { self.loaded()->build_shaders(programs_of(self)); },
          py::call_guard<py::gil_scoped_release>());
  // Other threads run while shaders compile. A traced function takes the interpreter's lock for itself.
  py::class_<TracedInstance>(module, "Instance", py::module_local())
      .def(py::init<std::shared_ptr<TracedModule>, c10::Device>())
      .def_property_readonly("core", &TracedInstance::instance, py::return_value_policy::reference_internal)
      .def("bind", &TracedInstance::bind, py::arg("name"), py::arg("tensor"), py::arg("may_grow") = false)
      .def("resume", [](TracedInstance& self) { self.instance().resume(); })
      .def("runs", [](TracedInstance& self) { return self.instance().runs(); })
      .def("unbind", &TracedInstance::unbind)
      .def("has", [](TracedInstance& self, const std::string& name) { return self.instance().has(name); })
      .def("trace", &TracedInstance::trace, py::arg("name"), py::arg("function"), py::arg("input_words") = 0,
           py::arg("options") = engine::kDecode, py::arg("sizes_vary") = false,
           py::call_guard<py::gil_scoped_release>())
      .def(
          "run",
          [](TracedInstance& self, const std::string& name, const std::vector<int32_t>& input) {
            with_torch_errors([&] { self.instance().run(name, std::as_bytes(std::span(input))); });
          },
          py::arg("name"), py::arg("input") = std::vector<int32_t>(), py::call_guard<py::gil_scoped_release>());
  module.def("dry_run", &dry_run);
  module.def("call_on_host", &call_on_host);
  module.def("blocks_from_host", &blocks_from_host);
  module.def("pause", &backend::pause);
}

}  // namespace torchwick::backend
