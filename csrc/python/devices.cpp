#include "runtime/devices.h"

#include "base/error.h"
#include "python/bindings.h"
#include "runtime/counters.h"

namespace torchwick::python {
namespace {

using namespace pybind11::literals;

// Python runs signal handlers only in its main thread.
void let_python_into_waits() {
  static const auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  host().check_for_interrupt = [] {
    if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  host().while_blocked = [](const std::function<void()>& block) {
    std::optional<py::gil_scoped_release> released;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
    block();
  };
  host().notify = [](const std::string& line) {
    const py::gil_scoped_acquire gil;
    py::print(line, "file"_a = py::module_::import("sys").attr("stderr"));
  };
}

py::list describe_adapters(const std::vector<runtime::Adapter>& adapters) {
  py::list described;
  for (const runtime::Adapter& adapter : adapters) {
    const Capabilities& limits = adapter.capabilities;
    described.append(
        py::dict("name"_a = adapter.name, "vendor"_a = adapter.vendor, "driver"_a = adapter.driver,
                 "backend"_a = adapter.backend, "kind"_a = runtime::name_of(limits.kind),
                 "features"_a = py::tuple(py::cast(adapter.features)), "max_buffer_bytes"_a = limits.max_buffer_bytes,
                 "max_binding_bytes"_a = limits.max_binding_bytes, "max_storage_buffers"_a = limits.max_storage_buffers,
                 "max_workgroup_bytes"_a = limits.max_workgroup_bytes));
  }
  return described;
}

// What the driver has free, and what lies idle in our pool. None if the driver does not say.
std::optional<int64_t> free_memory(int index) {
  try {
    runtime::Runtime* open = runtime::device_if_open(index);
    const runtime::MemoryUse use = open != nullptr ? open->memory_use() : runtime::MemoryUse();
    return runtime::memory_size(index).free + use.reserved - use.allocated;
  } catch (const Error&) {
    return std::nullopt;
  }
}

int64_t allocated_memory(int index) {
  runtime::Runtime* device = runtime::device_if_open(index);
  return device != nullptr ? device->memory_use().allocated : 0;
}

// Drivers crash if they are unloaded with work in flight.
void finish_work() {
  if (runtime::Runtime::is_forked()) return;
  for (runtime::Runtime* device : runtime::open_devices()) {
    try {
      device->synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody is left to use its results.
    }
  }
}

void bind_counters(py::module_& module) {
  module.def("stats", [] {
    py::dict stats;
    for (const auto& [name, counter] : runtime::counters().by_name()) stats[py::cast(name)] = counter->load();
    return stats;
  });
  module.def("reset_stats", [] {
    for (const auto& [name, counter] : runtime::counters().by_name()) *counter = 0;
  });
}

}  // namespace

void bind_devices(py::module_& module) {
  let_python_into_waits();
  module.def("is_built_with_dawn", &runtime::is_built_with_dawn);
  module.def("set_library_files", [](std::string asked_for, std::optional<std::filesystem::path> wgpu, uintptr_t dawn,
                                     std::string why_no_dawn, std::optional<std::filesystem::path> shader_cache) {
    runtime::set_library_files({std::move(asked_for),
                                std::move(wgpu).value_or(""),
                                {dawn, std::move(why_no_dawn)},
                                std::move(shader_cache).value_or("")});
  });
  module.def("library_choice",
             [] { return std::pair(runtime::library_choice().name, runtime::library_choice().reason); });
  module.def("all_adapters", [] { return describe_adapters(runtime::library_choice().adapters); });
  module.def("device_adapters", [] { return describe_adapters(runtime::device_adapters()); });
  module.def("free_memory", &free_memory, WithoutGil());
  module.def("allocated_memory", &allocated_memory, WithoutGil());
  module.def("finish_work", &finish_work, WithoutGil());
  bind_counters(module);
}

}  // namespace torchwick::python
