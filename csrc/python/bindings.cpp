#include "python/bindings.h"

#include "base/error.h"

namespace torchwick::python {
namespace {

void translate_errors(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const OutOfMemory& cause) {
    // It becomes torch's class once that has been imported.
    py::set_error(py::module_::import("_torchwick_startup._core").attr("OutOfMemoryError"), cause.what());
  } catch (const IndexOutOfRange& cause) {
    py::set_error(PyExc_IndexError, cause.what());
  }
}

}  // namespace
}  // namespace torchwick::python

PYBIND11_MODULE(_core, module) {
  const pybind11::exception<torchwick::OutOfMemory> out_of_memory(module, "OutOfMemoryError", PyExc_RuntimeError);
  pybind11::register_local_exception_translator(torchwick::python::translate_errors);
  torchwick::python::bind_devices(module);
  torchwick::python::bind_generation(module);
  torchwick::python::bind_conversations(module);
}
