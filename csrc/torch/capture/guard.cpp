#include "torch/capture/guard.h"

#include <c10/util/flat_hash_map.h>
#include <pybind11/eval.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <string_view>
#include <unordered_map>

#include "base/arithmetic.h"

namespace torchwick::backend {
namespace {

namespace py = pybind11;

// Past these, describing would take longer than recording again.
constexpr int kDeepest = 200;
constexpr size_t kMostObjects = 200000;
constexpr size_t kUsualObjects = 4096;
constexpr int64_t kLargestContents = kMiB;

// Native types, by how their state can be seen.
struct NativeTypes {
  static const NativeTypes& get() {
    static const auto* types = new NativeTypes;
    return *types;
  }

  static py::object type_in(const char* module, const char* name) { return py::module_::import(module).attr(name); }

  py::object ordered_dict = type_in("collections", "OrderedDict");
  // All of it is in references, which they show to the garbage collector.
  py::tuple transparent = py::eval("(object, dict, list, tuple, set, frozenset, property, staticmethod, classmethod)") +
                          py::make_tuple(ordered_dict, type_in("collections", "defaultdict"),
                                         type_in("collections", "deque"), type_in("functools", "partial"),
                                         type_in("types", "SimpleNamespace"), type_in("types", "MethodType"));
  // They have none that matters.
  py::tuple constant = py::make_tuple(type_in("enum", "Enum"), type_in("re", "Pattern"), py::eval("range"),
                                      type_in("types", "ModuleType"), type_in("types", "EllipsisType"),
                                      type_in("torch", "layout"), type_in("torch", "memory_format"));
  // Every class that is written in Python shares this function.
  traverseproc python_traverse = reinterpret_cast<PyTypeObject*>(type_in("enum", "Enum").ptr())->tp_traverse;
};

class GuardBuilder {
 public:
  GuardBuilder(ModelGuard& guard, const py::frozenset& known_packages, const py::tuple& ignored,
               const py::frozenset& ignored_names)
      : guard_(guard), known_packages_(known_packages), ignored_(ignored), ignored_names_(ignored_names) {
    for (const py::handle name : ignored_names) ignored_hashes_.push_back(py::hash(name));
    visited_.reserve(kUsualObjects);
    guard_.numbers.reserve(16 * kUsualObjects);
  }

  void add(py::handle value) {
    if (add_if_plain(value.ptr())) return;
    const auto [earlier, is_new] = visited_.emplace(value.ptr(), visited_.size());
    note(kObject, earlier->second);
    if (!is_new) return;
    if (depth_ == kDeepest || visited_.size() > kMostObjects) return give_up();
    ++depth_;
    add_contents(value);
    --depth_;
  }

 private:
  enum Tag : uint8_t { kSingleton, kInteger, kFloat, kText, kEmpty, kObject };

  enum class Kind : uint8_t { Tensor, Ignored, Constant, Transparent, Opaque };

  template <class... Numbers>
  void note(Numbers... numbers) {
    (guard_.numbers.push_back(static_cast<int64_t>(numbers)), ...);
  }

  void give_up() { guard_.is_complete = false; }
  void add_constant(py::handle value) { guard_.constants.push_back(py::reinterpret_borrow<py::object>(value)); }

  bool add_if_plain(PyObject* object) {
    if (object == Py_None || PyBool_Check(object) || THPDtype_Check(object)) {
      note(kSingleton, reinterpret_cast<intptr_t>(object));
    } else if (PyLong_CheckExact(object)) {
      note(kInteger, PyLong_AsUnsignedLongLongMask(object));
    } else if (PyFloat_CheckExact(object)) {
      note(kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
    } else if (PyUnicode_CheckExact(object) || THPDevice_Check(object)) {
      note(kText, PyObject_Hash(object));
    } else if ((is_plain_dict(object) && PyDict_GET_SIZE(object) == 0) ||
               (PyAnySet_CheckExact(object) && PySet_GET_SIZE(object) == 0)) {
      note(kEmpty);
    } else {
      return false;
    }
    return true;
  }

  bool is_plain_dict(PyObject* object) const {
    return PyDict_CheckExact(object) || py::type::handle_of(object).is(types_.ordered_dict);
  }

  void add_contents(py::handle value) {
    PyObject* object = value.ptr();
    if (is_plain_dict(object)) return add_items(value);
    if (PyFunction_Check(object)) return add_function(value);
    if (PyType_Check(object)) return add_class(value);
    if (PyCFunction_Check(object)) return add_native_function(value);
    const auto [known, is_new] = kinds_.try_emplace(Py_TYPE(object));
    const Kind kind = is_new ? known->second = kind_of(value) : known->second;
    if (kind == Kind::Tensor) return add_tensor(value);
    if (kind == Kind::Ignored) return;
    if (kind == Kind::Constant) return add_constant(value);
    if (PyObject_CheckBuffer(object) != 0) return add_buffer(value);
    kind == Kind::Transparent ? add_instance(value) : give_up();
  }

  // It follows from the object's class.
  Kind kind_of(py::handle value) const {
    if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) return Kind::Tensor;
    if (is_instance(value, ignored_)) return Kind::Ignored;
    if (is_instance(value, types_.constant)) return Kind::Constant;
    PyTypeObject* native = Py_TYPE(value.ptr());
    while (native->tp_traverse == types_.python_traverse) native = native->tp_base;
    const bool is_transparent = types_.transparent.contains(py::handle(reinterpret_cast<PyObject*>(native)));
    return is_transparent ? Kind::Transparent : Kind::Opaque;
  }

  // Unlike isinstance, this runs no code of the object's.
  static bool is_instance(py::handle value, const py::tuple& classes) {
    for (const py::handle each : classes) {
      if (PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(each.ptr())) != 0) return true;
    }
    return false;
  }

  void add_items(py::handle dict) {
    note(PyDict_GET_SIZE(dict.ptr()));
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dict.ptr(), &place, &key, &item) != 0;) {
      add(key);
      // A text's last number is its hash, which rules out nearly all names.
      const bool may_be_ignored =
          PyUnicode_CheckExact(key) && std::ranges::count(ignored_hashes_, guard_.numbers.back()) > 0;
      if (!may_be_ignored || !ignored_names_.contains(py::handle(key))) add(item);
    }
  }

  void add_attributes(py::handle value) {
    const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(value.ptr(), nullptr));
    attributes ? add(attributes) : PyErr_Clear();
  }

  void add_instance(py::handle value) {
    add(py::type::handle_of(value));
    if (Py_TYPE(value.ptr())->tp_dictoffset != 0) add_attributes(value);
    std::vector<PyObject*> referents;
    const visitproc collect = [](PyObject* referent, void* list) {
      static_cast<std::vector<PyObject*>*>(list)->push_back(referent);
      return 0;
    };
    if (const traverseproc traverse = Py_TYPE(value.ptr())->tp_traverse) traverse(value.ptr(), collect, &referents);
    note(referents.size());
    for (PyObject* referent : referents) add(referent);
  }

  void add_bytes(const void* data, int64_t bytes) {
    if (bytes > kLargestContents) return give_up();
    note(std::hash<std::string_view>()({static_cast<const char*>(data), static_cast<size_t>(bytes)}));
  }

  // Such as a NumPy array.
  void add_buffer(py::handle value) {
    Py_buffer view;
    if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_SIMPLE) != 0) {
      PyErr_Clear();
      return give_up();
    }
    add_bytes(view.buf, view.len);
    PyBuffer_Release(&view);
  }

  // A recording reads device memory when it runs, and takes the CPU's values as constants.
  void add_tensor(py::handle value) {
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    if (!tensor.has_storage()) return give_up();
    const c10::Storage& storage = tensor.storage();
    note(reinterpret_cast<intptr_t>(storage.data()), tensor.storage_offset(), tensor.scalar_type());
    for (int64_t d = 0; d < tensor.dim(); ++d) note(tensor.size(d), tensor.stride(d));
    if (tensor.is_cpu()) add_bytes(storage.data(), static_cast<int64_t>(storage.nbytes()));
    add(py::type::handle_of(value));
    add_attributes(value);
  }

  bool is_known(py::handle module_name) {
    if (!module_name || !PyUnicode_Check(module_name.ptr())) return false;
    const auto [known, is_new] = known_modules_.try_emplace(module_name.ptr());
    if (is_new) known->second = known_packages_.contains(module_name.attr("partition")(".")[py::int_(0)]);
    return known->second;
  }

  // Decorators copy `__module__`, so the function's globals say whose it is. Its closure holds what it decorates.
  void add_function(py::handle function) {
    if (!is_known(PyDict_GetItem(PyFunction_GET_GLOBALS(function.ptr()), name_.ptr()))) {
      guard_.has_unknown_code = true;
      return give_up();
    }
    add_constant(PyFunction_GET_CODE(function.ptr()));
    const py::handle closure = PyFunction_GET_CLOSURE(function.ptr());
    for (Py_ssize_t i = 0; closure && i < PyTuple_GET_SIZE(closure.ptr()); ++i) {
      PyObject* held = PyCell_GET(PyTuple_GET_ITEM(closure.ptr(), i));
      if (held != nullptr && !add_if_plain(held) && PyFunction_Check(held)) add(held);
    }
  }

  void add_native_function(py::handle function) {
    add_constant(function);
    PyObject* self = PyCFunction_GET_SELF(function.ptr());
    if (self != nullptr && !PyType_Check(self)) add(self);
  }

  void add_class(py::handle type) {
    const auto* raw = reinterpret_cast<PyTypeObject*>(type.ptr());
    note(reinterpret_cast<intptr_t>(raw));
    if ((raw->tp_flags & Py_TPFLAGS_HEAPTYPE) == 0 || ignored_.contains(type)) return;
    const bool known = is_known(PyDict_GetItem(raw->tp_dict, module_.ptr()));
    for (const auto& [name, member] : py::reinterpret_borrow<py::dict>(raw->tp_dict)) {
      if (PyFunction_Check(member.ptr())) {
        add(member);
      } else if (!is_bookkeeping(name) && !add_if_plain(member.ptr())) {
        known ? add_constant(member) : add(member);
      }
    }
    for (const py::handle base : py::handle(raw->tp_bases)) add(base);
  }

  // Python adds some of these to a class when they are first asked for.
  static bool is_bookkeeping(py::handle name) {
    const auto text = PyUnicode_Check(name.ptr()) ? name.cast<std::string_view>() : "";
    return text.starts_with("__") || text == "_abc_impl";
  }

  ModelGuard& guard_;
  const py::frozenset& known_packages_;
  const py::tuple& ignored_;
  const py::frozenset& ignored_names_;
  const NativeTypes& types_ = NativeTypes::get();
  py::str name_{"__name__"};
  py::str module_{"__module__"};
  std::vector<int64_t> ignored_hashes_;
  ska::flat_hash_map<PyObject*, size_t> visited_;
  std::unordered_map<PyTypeObject*, Kind> kinds_;
  std::unordered_map<PyObject*, bool> known_modules_;
  int depth_ = 0;
};

}  // namespace

ModelGuard::ModelGuard(const py::list& roots, const py::frozenset& known_packages, const py::tuple& ignored,
                       const py::frozenset& ignored_names) {
  GuardBuilder(*this, known_packages, ignored, ignored_names).add(roots);
}

bool ModelGuard::operator==(const ModelGuard& other) const {
  const auto identical = [](const py::object& one, const py::object& another) { return one.is(another); };
  return numbers == other.numbers && std::ranges::equal(constants, other.constants, identical);
}

}  // namespace torchwick::backend
