#pragma once

#include <torch/csrc/utils/pybind.h>

namespace torchwick::backend {

// Modules, and the session that generates with them.
void bind_modules(py::module_& module);

}  // namespace torchwick::backend
