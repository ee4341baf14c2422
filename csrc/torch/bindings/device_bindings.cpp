#include "torch/bindings/device_bindings.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/engine.h"
#include "runtime/counters.h"
#include "runtime/devices.h"
#include "torch/device/block_upload.h"
#include "torch/device/device.h"
#include "torch/device/generator.h"
#include "torch/device/storage.h"

namespace torchwick::backend {
namespace {

using namespace pybind11::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

engine::Engine& current_engine() { return engine::Engine::of_device(current_device()); }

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

py::dict describe_kernels(int index) {
  const engine::Engine& engine = engine::Engine::of_device(index);
  const Capabilities& found = engine.capabilities();
  std::optional<std::string> matrices;
  if (const auto& shape = found.matrices) {
    matrices = fmt::format("{}x{}x{} of {}, in subgroups of {}", shape->rows, shape->columns, shape->depth,
                           shape->f32_operands ? "f32" : "f16", shape->subgroup_size);
  }
  return py::dict("profile"_a = engine.profile(), "exact_halves"_a = found.has_exact_halves,
                  "ieee_math"_a = found.has_ieee_math, "subgroup_size"_a = found.min_subgroup_size,
                  "matrices"_a = matrices, "rounds_activations"_a = found.has_byte_products);
}

// As if the process had started with these variables besides its own.
void configure(const std::map<std::string, std::string>& variables) {
  KernelSettings settings = Settings::of_process().kernels;
  for (const auto& [variable, value] : variables) settings.read(variable, value);
  current_engine().configure(settings);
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

void bind_test_hooks(py::module_& module) {
  module.def("encoded_ahead", [] { return runtime::counters().encoded_ahead.load(); });
  module.def("bind_groups_made", [] { return runtime::counters().bind_groups_made.load(); });
  module.def("force_candidate", [](std::optional<size_t> candidate) { current_engine().force_candidate(candidate); });
  module.def("forget_shaders", [] { current_engine().forget_shaders(); });
  module.def("lose_device", [] { current_engine().runtime().lose_device(); });
  module.def("fail_next_submit", [] { current_engine().runtime().plan_mishap(runtime::Mishap::Fails); });
  module.def("hang_next_submit", [] { current_engine().runtime().plan_mishap(runtime::Mishap::NeverEnds); });
  module.def("pretend_speed", [](double speed) { current_engine().runtime().pretend_speed(speed); });
}

}  // namespace

void bind_devices(py::module_& module) {
  let_python_into_waits();
  module.def("set_library_files", [](std::string asked_for, std::optional<std::filesystem::path> wgpu,
                                     std::optional<std::filesystem::path> dawn) {
    runtime::set_library_files({std::move(asked_for), std::move(wgpu).value_or(""), std::move(dawn).value_or("")});
  });
  module.def("library_choice",
             [] { return std::pair(runtime::library_choice().name, runtime::library_choice().reason); });
  module.def("set_cache_folder", &engine::set_cache_folder);
  module.def("register_device", &register_device);
  module.def("all_adapters", [] { return describe_adapters(runtime::library_choice().adapters); });
  module.def("device_adapters", [] { return describe_adapters(runtime::device_adapters()); });
  module.def("device_count", &runtime::device_count);
  module.def(
      "open_device", [](int index) { engine::Engine::of_device(index); }, WithoutGil());
  module.def("describe_kernels", &describe_kernels);
  module.def("configure", &configure, WithoutGil());
  module.def("is_initialized", [] { return !runtime::open_devices().empty(); });
  module.def("after_fork", &runtime::after_fork);
  module.def("is_forked", &runtime::Runtime::is_forked);
  module.def("current_device", [] { return current_device(); });
  module.def("check_device_index", &runtime::check_device_index);
  module.def("set_device", [](c10::DeviceIndex index) {
    runtime::check_device_index(index);
    current_device() = index;
  });
  module.def("synchronize", &synchronize, WithoutGil());
  module.def("upload_blocks", &upload_blocks, WithoutGil());
  module.def("default_generator", &default_generator);
  module.def("seed_default_generators", &seed_default_generators);
  bind_counters(module);
  bind_test_hooks(module);
}

}  // namespace torchwick::backend
