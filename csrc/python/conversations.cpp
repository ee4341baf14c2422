#include "generate/conversation.h"
#include "generate/module_backend.h"
#include "generate/saved_model.h"
#include "python/bindings.h"

namespace torchwick::python {
namespace {

using generate::Conversation;
using generate::SavedModel;
using plan::Grid;
using plan::PackedMatrix;
using plan::Source;

// It owns its backend, which has to be made first.
struct DeviceConversation {
  generate::ModuleBackend backend;
  Conversation conversation;

  DeviceConversation(generate::Config config, runtime::Instance& target, runtime::Instance* drafter,
                     generate::ModuleBackend::Trace trace, generate::Capacity::Grow grow,
                     generate::Generator::Options options)
      : backend(target, drafter, std::move(trace)),
        conversation(std::move(config), backend, std::move(grow), std::move(options)) {}
};

void bind_sources(py::module_& module) {
  module.attr("FILE_SPAN") = Source::kFileSpan;
  py::enum_<ir::DType>(module, "DType")
      .value("BYTES", ir::DType::U8)
      .value("F16", ir::DType::F16)
      .value("BF16", ir::DType::BF16)
      .value("F32", ir::DType::F32);
  py::enum_<Source::Change>(module, "Change")
      .value("NONE", Source::Change::None)
      .value("MINUS_ONE", Source::Change::MinusOne)
      .value("LOG_OF_NEGATIVE", Source::Change::LogOfNegative);
  // clang-format off
  record<Grid>(module, "Grid") FIELD(Grid, address) FIELD(Grid, bits) FIELD(Grid, rows) FIELD(Grid, columns);
  record<PackedMatrix>(module, "PackedMatrix")
      FIELD(PackedMatrix, rows) FIELD(PackedMatrix, columns) FIELD(PackedMatrix, levels) FIELD(PackedMatrix, scales)
      FIELD(PackedMatrix, zeros) FIELD(PackedMatrix, scale_dtype) FIELD(PackedMatrix, scales_divide)
      FIELD(PackedMatrix, added_to_zeros);
  record<Source>(module, "Source")
      FIELD(Source, files) FIELD(Source, piece_bytes) FIELD(Source, starts) FIELD(Source, axes) FIELD(Source, stored)
      FIELD(Source, kept) FIELD(Source, change) FIELD(Source, contents) FIELD(Source, matrices);
  // clang-format on
}

void bind_saved_models(py::module_& module) {
  py::register_local_exception<generate::Unsaved>(module, "UnsavedError", PyExc_RuntimeError);
  module.attr("UNIT_SLOTS") = SavedModel::Cache::kUnitSlots;
  // clang-format off
  record<SavedModel::Cache>(module, "SavedCache")
      FIELD(SavedModel::Cache, name) FIELD(SavedModel::Cache, pages) FIELD(SavedModel::Cache, unit_bytes)
      FIELD(SavedModel::Cache, most_slots);
  record<SavedModel::Part>(module, "SavedPart")
      FIELD(SavedModel::Part, module) FIELD(SavedModel::Part, caches) FIELD(SavedModel::Part, in_host)
      FIELD(SavedModel::Part, first_programs);
  // clang-format on
  py::class_<SavedModel>(module, "SavedModel")
      .def(py::init<const std::vector<SavedModel::Part>&>(), WithoutGil())
      .def("load", &SavedModel::load, WithoutGil())
      .def("cancel", &SavedModel::cancel)
      .def("progress", &SavedModel::progress)
      .def("instance", &SavedModel::instance, py::return_value_policy::reference_internal)
      .def("grow", &SavedModel::grow, WithoutGil());
}

}  // namespace

void bind_conversations(py::module_& module) {
  bind_sources(module);
  bind_saved_models(module);
  module.attr("SNAPSHOTS") = Conversation::kSnapshots;
  py::class_<DeviceConversation>(module, "Conversation")
      .def(py::init<generate::Config, runtime::Instance&, runtime::Instance*, generate::ModuleBackend::Trace,
                    generate::Capacity::Grow, generate::Generator::Options>(),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>())
      .def(
          "go_back",
          [](DeviceConversation& self, const generate::Tokens& prompt, int32_t most) {
            return self.conversation.go_back(prompt, most);
          },
          WithoutGil())
      .def("fill", [](DeviceConversation& self, generate::Tokens tokens,
                      const std::function<void()>& write) { self.conversation.fill(std::move(tokens), write); })
      .def(
          "reply",
          [](DeviceConversation& self, generate::Request request, int32_t lasting,
             const Conversation::Observer& observer) {
            self.conversation.reply(std::move(request), lasting, observer);
          },
          WithoutGil())
      .def("clear", [](DeviceConversation& self) { self.conversation.clear(); })
      .def("usual_plans", [](const DeviceConversation& self) { return self.conversation.usual_plans(); });
}

}  // namespace torchwick::python
