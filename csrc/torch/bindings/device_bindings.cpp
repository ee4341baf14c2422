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
  module.def("set_cache_folder", &engine::set_cache_folder);
  module.def("register_device", &register_device);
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
  module.def("unpack_blocks", &unpack_blocks, WithoutGil());
  module.def("default_generator", &default_generator);
  module.def("seed_default_generators", &seed_default_generators);
  bind_test_hooks(module);
}

}  // namespace torchwick::backend
