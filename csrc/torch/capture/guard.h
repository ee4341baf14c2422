#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace torchwick::backend {

// The Python state that a recording could depend on: all that some roots lead to, but for the contents of device
// tensors. It is taken on every call of `generate()`, where Python would need many milliseconds.
struct ModelGuard {
  // Code in `known_packages` is taken to depend on nothing but its arguments. Objects of the `ignored` classes are
  // skipped, and so are the methods of those classes, and attributes with the `ignored_names`.
  ModelGuard(const pybind11::list& roots, const pybind11::frozenset& known_packages, const pybind11::tuple& ignored,
             const pybind11::frozenset& ignored_names);

  bool operator==(const ModelGuard& other) const;

  // False if it met other code, which may read anything, or an object whose state only native code can see. Equal
  // guards then prove nothing.
  bool is_complete = true;
  // Whether it met other code.
  bool has_unknown_code = false;
  std::vector<int64_t> numbers;
  // These compare by identity. They are kept, so that no other object can take their addresses.
  std::vector<pybind11::object> constants;
};

}  // namespace torchwick::backend
