#include "torch/description.h"

#include <torch/csrc/autograd/python_variable.h>

#include <unordered_set>

#include "base/lru_cache.h"

namespace torchwick::backend {
namespace {

namespace py = pybind11;

class Description {
 public:
  void add_attributes(py::handle object) {
    if (!visited_.insert(object.ptr()).second) return;
    const py::dict attributes = object.attr("__dict__");
    add_value(attributes, 0);
    if (!attributes.contains(submodules_)) return;
    for (const auto& [name, module] : py::dict(attributes[submodules_])) {
      if (!module.is_none()) add_attributes(module);
    }
  }

  py::list finish() {
    plain_.append(py::bytes(numbers_.bytes()));
    return plain_;
  }

 private:
  // Containers may hold themselves.
  static constexpr int kDeepest = 8;

  void add_value(py::handle value, int depth) {
    PyObject* object = value.ptr();
    if (value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
        PyUnicode_CheckExact(object)) {
      numbers_.add(0);
      plain_.append(value);
    } else if (depth < kDeepest && PyDict_Check(object)) {
      numbers_.add(PyDict_Size(object));
      for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(value)) add_value(item, depth + 1);
    } else if (depth < kDeepest && (PyList_Check(object) || PyTuple_Check(object))) {
      numbers_.add(py::len(value));
      for (const py::handle item : value) add_value(item, depth + 1);
    } else if (THPVariable_Check(object) && THPVariable_Unpack(object).has_storage()) {
      add_tensor(THPVariable_Unpack(object));
    } else {
      numbers_.add(reinterpret_cast<intptr_t>(object));
    }
  }

  void add_tensor(const at::Tensor& tensor) {
    numbers_.add(reinterpret_cast<intptr_t>(tensor.storage().data()), tensor.storage_offset(), tensor.scalar_type());
    for (int64_t d = 0; d < tensor.dim(); ++d) numbers_.add(tensor.size(d), tensor.stride(d));
  }

  py::str submodules_{"_modules"};
  std::unordered_set<PyObject*> visited_;
  // Values that compare by equality; all else is in the numbers.
  py::list plain_;
  Key numbers_;
};

}  // namespace

py::list describe_attributes(py::handle object) {
  Description description;
  description.add_attributes(object);
  return description.finish();
}

}  // namespace torchwick::backend
