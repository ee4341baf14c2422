#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

// The extension that needs no torch. The other one takes and gives its types.
namespace torchwick::python {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A struct that Python makes from keywords.
template <class Type>
py::class_<Type> record(py::module_& module, const char* name) {
  const auto from_keywords = [](const py::kwargs& fields) {
    auto made = std::make_unique<Type>();
    const py::object view = py::cast(made.get(), py::return_value_policy::reference);
    for (const auto& [field, value] : fields) py::setattr(view, field, value);
    return made;
  };
  return py::class_<Type>(module, name).def(py::init(from_keywords));
}

#define FIELD(Type, name) .def_readwrite(#name, &Type::name)

void bind_devices(py::module_& module);
void bind_generation(py::module_& module);
void bind_conversations(py::module_& module);

}  // namespace torchwick::python
