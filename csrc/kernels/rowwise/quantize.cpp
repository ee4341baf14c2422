#include "kernels/rowwise/quantize.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "kernels/codegen/hooks.h"

namespace torchwick::kernels {
namespace {

constexpr int kQuantizingThreads = 64;

const ir::BlockFormat& written_format() { return ir::block_format("Q8_0"); }

// In elements from `base`.
ir::Expr position_of_place(const ir::Term& place, int64_t base) {
  ir::Term position{.kind = ir::Term::Kind::Position, .dtype = ir::DType::I32, .index = place.index};
  const ir::Expr direct = ir::Expr(std::move(position)) - ir::int32(base);
  return place.args.empty() ? direct : direct + place.args[0];
}

// Two blocks' scales share a word.
void add_writes(Hooks& hooks, size_t store, const BoundBuffer& buffer) {
  hooks.add_code(
      fmt::format("fn word_{0}(at: u32, bits: u32) {{ atomicStore(&{1}[at], bits); }}\n"
                  "fn half_{0}(at: u32, shift: u32, bits: u32) {{\n"
                  "  atomicAnd(&{1}[at], ~(0xffffu << shift));\n"
                  "  atomicOr(&{1}[at], bits << shift);\n"
                  "}}\n\n",
                  store, buffer.name));
}

}  // namespace

bool writes_blocks(const ir::Node& node, const ir::Graph& graph) {
  return std::ranges::any_of(node.stores, [&](const ir::Store& store) {
    return store.place && graph.buffers[store.place->buffer].format != nullptr;
  });
}

bool can_quantize(const ir::Node& node, const ir::Graph& graph) {
  const ir::BlockFormat& format = written_format();
  return node.family == ir::Family::Map && std::ranges::all_of(node.stores, [&](const ir::Store& store) {
           return graph.buffers[store.place->buffer].format == &format && is_packed(*store.place, format.elements);
         });
}

void lower_quantize(const ir::Node& node, Lowering& lowering) {
  if (!can_quantize(node, lowering.graph)) fail("quantised memory can be written only in whole blocks of Q8_0");
  const ir::BlockFormat& format = written_format();
  Hooks hooks(lowering.graph, lowering.target, {"quantize"}, kQuantizingThreads);
  hooks.define("STORES", std::ssize(node.stores));
  hooks.define("GROUP_WORDS", format.group_bytes() / 4);
  hooks.define("SCALE_WORDS", format.group_blocks * format.field_bytes[0] / 4);
  // The legality check counts one binding for each buffer that a map reads.
  hooks.share_bindings(true);
  for (size_t s = 0; s < node.stores.size(); ++s) {
    add_writes(hooks, s, hooks.bind_for_writing(*node.stores[s].place, 1, true));
  }

  int64_t most = 0;
  for (size_t s = 0; s < node.stores.size(); ++s) {
    const auto& [place, value, guard] = node.stores[s];
    const ir::Expr position = position_of_place(*place, hooks.bind_blocks(*place).base);
    hooks.add_packet(fmt::format("values_{}", s), value, 4);
    hooks.add_value(fmt::format("place_{}", s), position);
    hooks.add_value(fmt::format("is_wanted_{}", s), guard ? guard : ir::constant(1, ir::DType::Bool));
    hooks.add_parameter(fmt::format("count_{}", s), place->count());
    most = std::max(most, place->count());
  }
  lowering.dispatches.push_back(
      hooks.finish("quantize", std::ssize(node.stores) * ceil_div(most / 4, kQuantizingThreads)));
}

}  // namespace torchwick::kernels
