#pragma once

#include <torch/csrc/utils/pybind.h>

namespace torchwick::backend {

// Traces a function, and gives Python its plans for devices that are elsewhere.
void bind_export(py::module_& module);

}  // namespace torchwick::backend
