#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/bindings/device_bindings.h"
#include "torch/bindings/export.h"
#include "torch/bindings/modules.h"
#include "torch/capture/guard.h"
#include "torch/capture/program.h"
#include "torch/device/generator.h"
#include "torch/device/quantized.h"
#include "torch/device/transfer.h"
#include "torch/errors.h"
#include "torch/ops/cross_entropy.h"
#include "torch/ops/decoding.h"

namespace torchwick::backend {
namespace {

c10::IValue from_python(py::handle object) {
  PyObject* raw = object.ptr();
  if (THPVariable_Check(raw)) return THPVariable_Unpack(raw);
  if (object.is_none()) return {};
  if (PyBool_Check(raw)) return object.cast<bool>();
  if (PyLong_Check(raw)) return object.cast<int64_t>();
  if (PyFloat_Check(raw)) return object.cast<double>();
  if (PyComplex_Check(raw)) return c10::complex<double>(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
  if (PyUnicode_Check(raw)) return object.cast<std::string>();
  if (THPDevice_Check(raw)) return object.cast<c10::Device>();
  if (THPDtype_Check(raw)) return reinterpret_cast<THPDtype*>(raw)->scalar_type;
  if (THPLayout_Check(raw)) return reinterpret_cast<THPLayout*>(raw)->layout;
  if (THPMemoryFormat_Check(raw)) return reinterpret_cast<THPMemoryFormat*>(raw)->memory_format;
  throw py::type_error(fmt::format("a compiled graph cannot take a {}", Py_TYPE(raw)->tp_name));
}

py::list to_python(const std::vector<c10::IValue>& values) {
  py::list objects;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      objects.append(value.toTensor());
    } else if (value.isBool()) {
      objects.append(value.toBool());
    } else if (value.isDouble()) {
      objects.append(value.toDouble());
    } else {
      objects.append(value.isNone() ? py::none() : py::cast(value.toInt()));
    }
  }
  return objects;
}

Operand operand_from(py::handle object) {
  if (py::isinstance<Reference>(object)) return {object.cast<Reference>()};
  if (!py::isinstance<py::list>(object) && !py::isinstance<py::tuple>(object)) return {from_python(object)};
  std::vector<Operand> items;
  for (const py::handle item : object) items.push_back(operand_from(item));
  return {std::move(items)};
}

// (target, arguments), where the target is a function or an op's (name, overload), and `...` marks a default.
Instruction instruction_from(const py::tuple& pair) {
  Instruction instruction;
  if (py::isinstance<py::tuple>(pair[0])) {
    const auto [name, overload] = pair[0].cast<std::pair<std::string, std::string>>();
    instruction.target = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  } else {
    instruction.target = [function = py::object(pair[0])](const std::vector<c10::IValue>& arguments) {
      const py::gil_scoped_acquire gil;
      return from_python(function(*to_python(arguments)));
    };
  }
  for (const py::handle argument : pair[1]) {
    instruction.arguments.push_back(argument.is(py::ellipsis()) ? std::nullopt : std::optional(operand_from(argument)));
  }
  return instruction;
}

std::shared_ptr<Program> make_program(const std::vector<py::tuple>& instructions, const py::list& outputs,
                                      bool sizes_vary) {
  std::vector<Instruction> converted;
  std::ranges::transform(instructions, std::back_inserter(converted), instruction_from);
  return std::make_shared<Program>(std::move(converted), std::get<std::vector<Operand>>(operand_from(outputs).content),
                                   sizes_vary);
}

py::list run_program(Program& program, const py::sequence& inputs) {
  std::vector<c10::IValue> values;
  values.reserve(inputs.size());
  for (const py::handle input : inputs) values.push_back(from_python(input));
  std::vector<c10::IValue> outputs;
  {
    const py::gil_scoped_release released;
    outputs = program.run(values);
  }
  return to_python(outputs);
}

void bind_programs(py::module_& module) {
  py::register_local_exception<UncompiledInstruction>(module, "UncompiledInstruction");
  py::class_<Reference>(module, "Reference", py::module_local()).def(py::init<size_t, std::optional<size_t>>());
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init(&make_program))
      .def("run", &run_program);
  module.def("download_all", &download_all, py::call_guard<py::gil_scoped_release>());
  module.def("content_hashes", &content_hashes, py::call_guard<py::gil_scoped_release>());
}

void bind_decoding(py::module_& module) {
  py::register_local_exception<NotRecordable>(module, "NotRecordableError", PyExc_RuntimeError);
  py::class_<ModelGuard>(module, "ModelGuard", py::module_local())
      .def(py::init<const py::list&, const py::frozenset&, const py::tuple&, const py::frozenset&>())
      .def("__eq__", &ModelGuard::operator==)
      .def_readonly("is_complete", &ModelGuard::is_complete)
      .def_readonly("has_unknown_code", &ModelGuard::has_unknown_code);
  py::class_<RandomStream>(module, "RandomStream", py::module_local())
      .def_readonly("seed", &RandomStream::seed)
      .def_readonly("offset", &RandomStream::offset);
  module.def("reserve_random", [](c10::Device device, int64_t count) { return reserve_random({}, device, count); });
  module.def("return_unused_random", &return_unused_random);
  py::class_<Scoring>(module, "Scoring", py::module_local())
      .def(py::init<std::optional<double>, std::optional<double>, std::optional<at::Tensor>,
                    std::optional<at::Tensor>>(),
           py::arg("scale"), py::arg("soft_cap") = py::none(), py::arg("sinks") = py::none(),
           py::arg("bias") = py::none());
  module.def("attend_between", &attend_between);
  module.def("attend_paged", &attend_paged);
  module.def("write_slots", &write_slots);
  module.def("read_slots", &read_slots);
  module.def("grown", &grown);
  module.def("cross_entropy", &cross_entropy);
  module.def("gumbel_noise", &gumbel_noise);
}

void bind_quantized(py::module_& module) {
  module.attr("CHAPTER_ELEMENTS") = ir::BlockFormat::kChapterElements;
  py::dict formats;
  for (const ir::BlockFormat& format : ir::block_formats()) {
    formats[py::cast(format.name)] =
        py::make_tuple(format.elements, format.field_bytes, format.book_bytes, format.group_blocks);
  }
  module.attr("BLOCK_FORMATS") = formats;
  module.def("as_quantized", &as_quantized);
  module.def("bytes_in_host_memory", &bytes_in_host_memory);
  module.def("is_in_host_memory", &is_in_host_memory);
  module.def("groups_of", &groups_of);
  module.def("with_decoded_dtype", &with_decoded_dtype);
  module.def("block_format", [](const at::Tensor& tensor) {
    const ir::BlockFormat* format = format_of(tensor);
    return format != nullptr ? std::optional(format->name) : std::nullopt;
  });
}

void translate_torch_errors(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

}  // namespace
}  // namespace torchwick::backend

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(torchwick::backend::translate_torch_errors);
  torchwick::backend::bind_devices(module);
  torchwick::backend::bind_programs(module);
  torchwick::backend::bind_decoding(module);
  torchwick::backend::bind_modules(module);
  torchwick::backend::bind_quantized(module);
  torchwick::backend::bind_export(module);
}
