#pragma once

#include <pybind11/pybind11.h>

namespace torchwick::backend {

// What a recording could depend on in an object and in its submodules, but for the contents of tensors. Two
// descriptions are equal if nothing of that changed. It is taken on every call of `generate()`, where Python needs
// milliseconds.
pybind11::list describe_attributes(pybind11::handle object);

}  // namespace torchwick::backend
