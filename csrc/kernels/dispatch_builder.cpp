#include "kernels/dispatch_builder.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace torchwick::kernels {
namespace {

constexpr int64_t kWidestItem = 16;

std::string_view item_type(int words, bool atomic) {
  if (atomic) return "atomic<u32>";
  if (words == 1) return "u32";
  return words == 2 ? "vec2u" : "vec4u";
}

}  // namespace

int64_t window_bytes(const ir::Term& access) {
  return access.end_byte() - access.first_byte() + kBindingAlignment + kWidestItem;
}

DispatchBuilder::DispatchBuilder(const ir::Graph& graph, const Target& target, std::vector<std::string_view> skeletons,
                                 int threads)
    : graph_(graph), target_(target), skeletons_(std::move(skeletons)) {
  skeletons_.emplace_back("entry");
  defines_ = {{"THREADS", threads}, {"GRID_WIDTH", plan::kGridWidth}, {"FOUR", 4}};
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

ir::DType DispatchBuilder::stored_type(const ir::Term& access) const {
  if (!graph_.buffers[access.buffer].wide) return access.dtype;
  return is_float(access.dtype) ? ir::DType::F32 : ir::DType::I32;
}

plan::Binding DispatchBuilder::window(const ir::Term& access) const {
  if (graph_.buffers[access.buffer].bytes <= target_.capabilities.max_binding_bytes) return {access.buffer};
  const int64_t start = round_down(access.first_byte(), kBindingAlignment);
  return {access.buffer, start, round_up(access.end_byte(), kWidestItem) - start};
}

BoundBuffer DispatchBuilder::bound(size_t entry, const ir::Term& access) const {
  const Entry& found = entries_[entry];
  return {fmt::format("b{}", entry), found.words, found.atomic, stored_type(access),
          found.range.offset / size_of(access.dtype)};
}

BoundBuffer DispatchBuilder::bind_for_writing(const ir::Term& place, int words, bool atomic) {
  entries_.push_back({window(place), words, atomic, true});
  return bound(entries_.size() - 1, place);
}

BoundBuffer DispatchBuilder::bind_for_reading(const ir::Term& load, int words) {
  const plan::Binding range = window(load);
  const auto serves = [&](const Entry& entry) {
    if (entry.range.buffer != range.buffer) return false;
    return entry.writable ||
           (entry.words == words && entry.range.offset == range.offset && entry.range.bytes == range.bytes);
  };
  const auto entry = static_cast<size_t>(std::ranges::find_if(entries_, serves) - entries_.begin());
  if (entry == entries_.size()) entries_.push_back({range, words, false, false});
  return bound(entry, load);
}

std::string DispatchBuilder::declarations() const {
  std::string text =
      fmt::format("struct Params {{\n{}}}\n@group(0) @binding(0) var<uniform> params: Params;\n", fields_);
  for (size_t i = 0; i < entries_.size(); ++i) {
    text +=
        fmt::format("@group(0) @binding({}) var<storage, {}> b{}: array<{}>;\n", i + 1,
                    entries_[i].writable ? "read_write" : "read", i, item_type(entries_[i].words, entries_[i].atomic));
  }
  for (const auto& [name, value] : defines_) text += fmt::format("const {} = {}u;\n", name, value);
  return fmt::format("{}\n{}", text, code_);
}

plan::Shader DispatchBuilder::assemble(std::string name, const std::string& declared) const {
  plan::Shader shader{std::move(name), declared, {}};
  for (const std::string_view skeleton : skeletons_) {
    shader.source += fmt::format("{}\n", expand_template(embedded_wgsl().at(skeleton), defines_));
  }
  for (const Entry& entry : entries_) shader.writable.push_back(entry.writable);

  const std::string library = library_for(shader.source);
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
  add_parameter("workgroups", workgroups);
  const std::string declared = declarations();

  // Every layer of a model asks for the same few shaders, and expanding one costs more than all the rest.
  static std::mutex mutex;
  static auto* assembled = new LruCache<std::shared_ptr<const plan::Shader>>(1024);
  plan::Dispatch dispatch{.shader = {}, .bindings = {}, .parameters = std::move(parameters_), .workgroups = workgroups};
  {
    const std::lock_guard lock(mutex);
    dispatch.shader = assembled->find_or_make(
        name + declared, [&] { return std::make_shared<const plan::Shader>(assemble(name, declared)); });
  }
  for (const Entry& entry : entries_) dispatch.bindings.push_back(entry.range);
  if (dispatch.shader->writable.size() > entries_.size()) dispatch.bindings.push_back({plan::kFaultBuffer});
  return dispatch;
}

}  // namespace torchwick::kernels
