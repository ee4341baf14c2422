#pragma once

#include <pybind11/pybind11.h>

namespace torchwick::backend {

// The part of the extension that lists, opens and sets up devices.
void bind_devices(pybind11::module_& module);

}  // namespace torchwick::backend
