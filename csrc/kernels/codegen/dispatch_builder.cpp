#include "kernels/codegen/dispatch_builder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <regex>
#include <utility>

#include "base/error.h"

namespace torchwick::kernels {
namespace {

constexpr int64_t kWidestItem = 16;

std::string block_decoder(const ir::BlockFormat& format, size_t entry) {
  Defines defines = {{"B", static_cast<int64_t>(entry)},    {"ELEMENTS", format.elements},
                     {"GROUP_BLOCKS", format.group_blocks}, {"GROUP_BYTES", format.group_bytes()},
                     {"BOOK_BYTES", format.book_bytes},     {"CHAPTER", ir::BlockFormat::kChapterElements}};
  for (const ir::BlockFormat& each : ir::block_formats()) defines[std::string(each.decoder())] = 0;
  defines[std::string(format.decoder())] = 1;
  int64_t start = 0;
  for (size_t field = 0; field < format.field_bytes.size(); ++field) {
    defines[fmt::format("START_{}", field)] = start;
    defines[fmt::format("BYTES_{}", field)] = format.field_bytes[field];
    start += format.group_blocks * format.field_bytes[field];
  }
  return expand_template(embedded_wgsl().at("blocks"), defines);
}

std::vector<std::string_view> library_variants(const Capabilities& capabilities) {
  std::vector<std::string_view> variants;
  if (!capabilities.has_exact_halves) variants.emplace_back("variants/safe_halves");
  if (!capabilities.has_ieee_math) variants.emplace_back("variants/safe_math");
  if (capabilities.emulates_flushing) variants.emplace_back("variants/flushing");
  return variants;
}

std::string with_emulated_matrices(const std::string& source) {
  const std::regex load(R"(subgroupMatrixLoad<(\w+), (\w+)>\(&staged, )");
  const std::regex store(R"(subgroupMatrixStore<(\w+)>\(&staged, )");
  const std::regex load_halved(R"(subgroupMatrixLoad<Left, row_major>\(&b\d+, )");
  const std::string loading = std::regex_replace(source, load, "load_$1_$2(");
  return std::regex_replace(std::regex_replace(loading, load_halved, "load_halved("), store, "store_$1(");
}

std::string_view item_type(int words, bool atomic) {
  if (atomic) return "atomic<u32>";
  if (words == 1) return "u32";
  return words == 2 ? "vec2u" : "vec4u";
}

}  // namespace

int64_t window_bytes(const ir::Term& access, const ir::Buffer& buffer) {
  if (const ir::BlockFormat* format = buffer.format) {
    return format->bytes_for(access.end_element() - access.first_element()) +
           format->bytes_for(format->aligned_elements());
  }
  return access.end_byte() - access.first_byte() + kBindingAlignment + kWidestItem;
}

DispatchBuilder::DispatchBuilder(const ir::Graph& graph, const Target& target, std::vector<std::string_view> skeletons,
                                 int threads)
    : graph_(graph), target_(target), skeletons_(std::move(skeletons)) {
  skeletons_.emplace_back("entry");
  defines_ = {{"THREADS", threads}, {"GRID_WIDTH", plan::kGridWidth}, {"FOUR", 4}, {"SUBGROUP", 0}};
}

void DispatchBuilder::use_halves(const MatrixShape& shape) {
  skeletons_.emplace_back(shape.is_emulated ? "f16_emulated" : "f16");
  if (!shape.is_emulated) directives_ = "enable f16;\n";
}

void DispatchBuilder::use_matrices(const MatrixShape& shape) {
  if (!shape.f32_operands) use_halves(shape);
  skeletons_.emplace_back(shape.is_emulated ? "matrices_emulated" : "matrices");
  define("MATRIX_ROWS", shape.rows);
  define("MATRIX_COLUMNS", shape.columns);
  define("MATRIX_DEPTH", shape.depth);
  define("F32_OPERANDS", shape.f32_operands);
  define("STAGES_LEFT", 1);
  define("SUBGROUP", shape.subgroup_size);
  define("SETS_SUBGROUP", shape.sets_subgroup_size);
  define("EMULATED", shape.is_emulated);
  uses_tensor_cores_ = !shape.f32_operands && !shape.is_emulated;
  if (shape.is_emulated) return;
  directives_ = fmt::format("enable f16, chromium_experimental_subgroup_matrix{};\n",
                            shape.sets_subgroup_size ? ", subgroup_size_control" : "");
}

void DispatchBuilder::add_parameter(std::string_view name, int64_t value) {
  fields_ += fmt::format("  {}: u32,\n", name);
  parameters_.push_back(static_cast<uint32_t>(value));
}

std::string DispatchBuilder::add_parameter(int64_t value) {
  const std::string name = fmt::format("p{}", parameters_.size());
  add_parameter(name, value);
  return fmt::format("params.{}", name);
}

std::string DispatchBuilder::add_size(int64_t value) {
  return sizes_fixed_ ? fmt::format("{}u", value) : add_parameter(value);
}

std::string DispatchBuilder::add_divisor(int64_t value) {
  return divisors_fixed_ ? fmt::format("{}u", value) : add_size(value);
}

void DispatchBuilder::keep_in_workgroup(std::span<const ir::BufferId> buffers, int64_t workgroups) {
  for (const ir::BufferId buffer : buffers)
    locals_.push_back({buffer, graph_.buffers[buffer].bytes / workgroups, false});
}

ir::DType DispatchBuilder::stored_type(const ir::Term& access) const {
  if (!graph_.buffers[access.buffer].wide) return access.dtype;
  return is_float(access.dtype) ? ir::DType::F32 : ir::DType::I32;
}

plan::Binding DispatchBuilder::window(const ir::Term& access) const {
  if (graph_.buffers[access.buffer].bytes <= target_.capabilities.max_binding_bytes) return {access.buffer};
  if (const ir::BlockFormat* format = format_of(access)) {
    const int64_t start = format->bytes_for(round_down(access.first_element(), format->aligned_elements()));
    return {access.buffer, start, format->bytes_for(access.end_element()) - start};
  }
  const int64_t start = round_down(access.first_byte(), kBindingAlignment);
  return {access.buffer, start, round_up(access.end_byte(), kWidestItem) - start};
}

BoundBuffer DispatchBuilder::bound(size_t entry, const ir::Term& access) const {
  const Entry& found = entries_[entry];
  return {fmt::format("b{}", entry), found.words, found.atomic, stored_type(access),
          found.range.offset / size_of(access.dtype)};
}

BoundBuffer DispatchBuilder::bound(const Local& local, const ir::Term& access) const {
  return {fmt::format("local{}", &local - locals_.data()),
          1,
          local.atomic,
          stored_type(access),
          0,
          local.bytes < graph_.buffers[local.buffer].bytes ? local.bytes / size_of(stored_type(access)) : 0};
}

BoundBuffer DispatchBuilder::bind_for_writing(const ir::Term& place, int words, bool atomic) {
  if (const auto local = std::ranges::find(locals_, place.buffer, &Local::buffer); local != locals_.end()) {
    local->atomic = atomic;
    return bound(*local, place);
  }
  const auto holds = [&](const Entry& entry) { return entry.range.buffer == place.buffer; };
  const auto entry = static_cast<size_t>(std::ranges::find_if(entries_, holds) - entries_.begin());
  if (entry == entries_.size()) entries_.push_back({window(place), words, atomic, true});
  return bound(entry, place);
}

BoundBuffer DispatchBuilder::bind_for_reading(const ir::Term& load, int words) {
  if (const auto local = std::ranges::find(locals_, load.buffer, &Local::buffer); local != locals_.end()) {
    return bound(*local, load);
  }
  const plan::Binding range = window(load);
  const auto serves = [&](const Entry& entry) {
    if (entry.range.buffer != range.buffer) return false;
    return entry.writable || ((entry.words == words || share_bindings_) && entry.range.offset == range.offset &&
                              entry.range.bytes == range.bytes);
  };
  const auto entry = static_cast<size_t>(std::ranges::find_if(entries_, serves) - entries_.begin());
  if (entry == entries_.size()) entries_.push_back({range, words, false, false});
  return bound(entry, load);
}

BoundBuffer DispatchBuilder::bind_blocks(const ir::Term& load) {
  const ir::BlockFormat& format = *format_of(load);
  const size_t known = entries_.size();
  BoundBuffer buffer = bind_for_reading(load, 4);
  if (entries_.size() > known) add_code(block_decoder(format, known));
  buffer.name.erase(0, 1);
  buffer.base = window(load).offset / format.bytes_for(format.aligned_elements()) * format.aligned_elements();
  return buffer;
}

std::string DispatchBuilder::declarations() const {
  std::string text = fmt::format("{}struct Params {{\n{}}}\n@group(0) @binding(0) var<uniform> params: Params;\n",
                                 directives_, fields_);
  for (size_t i = 0; i < entries_.size(); ++i) {
    text +=
        fmt::format("@group(0) @binding({}) var<storage, {}> b{}: array<{}>;\n", i + 1,
                    entries_[i].writable ? "read_write" : "read", i, item_type(entries_[i].words, entries_[i].atomic));
  }
  for (size_t i = 0; i < locals_.size(); ++i) {
    text += fmt::format("var<workgroup> local{}: array<{}, {}>;\n", i, item_type(1, locals_[i].atomic),
                        ceil_div(locals_[i].bytes, 4));
  }
  for (const auto& [name, value] : defines_) text += fmt::format("const {} = {}u;\n", name, value);
  return fmt::format("{}\n{}", text, code_);
}

plan::Shader DispatchBuilder::assemble(std::string name, const std::string& declared) const {
  plan::Shader shader{std::move(name), declared, {}, uses_tensor_cores_};
  for (const std::string_view skeleton : skeletons_) {
    shader.source += fmt::format("{}\n", expand_template(embedded_wgsl().at(skeleton), defines_));
  }
  if (std::ranges::count(skeletons_, "matrices_emulated") > 0) shader.source = with_emulated_matrices(shader.source);
  for (const Entry& entry : entries_) shader.writable.push_back(entry.writable);

  const std::string library = library_for(shader.source, library_variants(target_.capabilities));
  if (library.find("&faults[") != std::string::npos) {
    shader.writable.push_back(true);
    shader.source += fmt::format("@group(0) @binding({}) var<storage, read_write> faults: array<atomic<u32>>;\n\n",
                                 shader.writable.size());
  }
  shader.source += library;
  if (std::cmp_greater(shader.writable.size(), target_.capabilities.max_storage_buffers)) {
    fail("{}: needs {} buffers at once, and the device binds at most {}", shader.name, shader.writable.size(),
         target_.capabilities.max_storage_buffers);
  }
  return shader;
}

plan::Dispatch DispatchBuilder::finish(std::string name, int64_t workgroups) {
  add_parameter("first_workgroup", 0);
  add_parameter("end_workgroup", workgroups);
  const std::string declared = declarations();
  const std::string key = fmt::format("{} {} {}", name, library_variants(target_.capabilities), declared);

  // Every layer of a model asks for the same few shaders, and expanding one costs more than all the rest.
  static std::mutex mutex;
  static auto* assembled = new LruCache<std::shared_ptr<const plan::Shader>>(1024);
  plan::Dispatch dispatch{.shader = {}, .bindings = {}, .parameters = std::move(parameters_), .workgroups = workgroups};
  {
    const std::lock_guard lock(mutex);
    dispatch.shader =
        assembled->find_or_make(key, [&] { return std::make_shared<const plan::Shader>(assemble(name, declared)); });
  }
  for (const Entry& entry : entries_) dispatch.bindings.push_back(entry.range);
  if (dispatch.shader->writable.size() > entries_.size()) dispatch.bindings.push_back({plan::kFaultBuffer});
  return dispatch;
}

}  // namespace torchwick::kernels
