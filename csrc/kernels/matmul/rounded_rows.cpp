#include <fmt/format.h>

#include <algorithm>

#include "kernels/matmul/rounded_rows.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;
using Form = PreparedRows::Form;

constexpr int kItemWords = 4;
// The halves in an item.
constexpr int kHalvedPacket = 8;
constexpr int64_t kMostHeldPackets = 4;
// The matmuls of one input follow each other, but for an adapter's in between.
constexpr size_t kRememberedRows = 3;

int64_t rows_of(const ir::Node& node) { return node.dims[kBatch] * node.dims[kRows]; }

int64_t packets_of(const ir::Node& node) { return rows_of(node) * node.dims[kDepth] / kRoundedPacket; }

int64_t rounded_words(const ir::Node& node) { return kItemWords * (3 * packets_of(node) + rows_of(node)); }

void add_item_store(Hooks& hooks, std::string_view name, const ir::Expr& temporary, int words) {
  hooks.add_code(fmt::format("fn {}(i: u32, item: vec{}u) {{ {}[i] = item; }}\n", name, words,
                             hooks.bind_for_writing(*temporary, words, false).name));
}

// A float for each row, of those that lie in `temporary`.
ir::Expr each_row(const ir::Node& matmul, const ir::Expr& temporary, int64_t first, int64_t stride) {
  return ir::load(temporary->buffer, ir::DType::F32, ir::Layout({{rows_of(matmul), stride}}, first));
}

void add_rounding(const ir::Node& matmul, PreparedRows& rows, Lowering& lowering) {
  const ir::Expr& row_sum = matmul.inputs[kRowSum];
  rows.values = lowering.graph.add_temporary(ir::DType::I32, rounded_words(matmul));
  rows.sums = each_row(matmul, rows.values, 3 * packets_of(matmul) * kItemWords, kItemWords);
  const int threads = row_sum || rows.form == Form::PacketsOfBytes ? 256 : 32;
  Hooks hooks(lowering.graph, lowering.target, {"round_rows", "row_totals"}, threads);
  hooks.fix_divisors(true);
  hooks.define("ROW_SUM", static_cast<bool>(row_sum));
  hooks.define("ONE_SCALE", rows.form == Form::PacketsOfBytes);
  add_item_store(hooks, "store_rounded", rows.values, kItemWords);
  hooks.add_packet("left", matmul.inputs[kLeft], ir::BlockFormat::kStrip);
  if (row_sum) hooks.add_packet("row_sum_term", row_sum, kRoundedPacket);
  hooks.add_parameter("packets", packets_of(matmul));
  hooks.add_parameter("row_packets", matmul.dims[kDepth] / kRoundedPacket);
  lowering.dispatches.push_back(hooks.finish(row_sum ? "round_rows_norm" : "round_rows",
                                             row_sum ? rows_of(matmul) : ceil_div(packets_of(matmul), threads)));
}

void add_halving(const ir::Node& matmul, PreparedRows& rows, Lowering& lowering) {
  const ir::Expr& row_sum = matmul.inputs[kRowSum];
  const MatrixShape& shape = *lowering.target.capabilities.matrices;
  const int64_t depth = matmul.dims[kDepth];
  rows.values = lowering.graph.add_temporary(ir::DType::F16, round_up(rows_of(matmul), shape.rows) * depth);
  const ir::Expr factors = lowering.graph.add_temporary(ir::DType::F32, 2 * rows_of(matmul));
  rows.units = each_row(matmul, factors, 0, 2);
  rows.sums = each_row(matmul, factors, 1, 2);
  const Target& target = lowering.target;
  const int64_t packets = depth / kHalvedPacket;
  const int64_t most = target.options.has_one_size ? std::min(target.capabilities.max_workgroup_threads, 1024) : 256;
  const int64_t threads = std::min<int64_t>(packets <= 256 ? 64 : packets <= 1024 ? 256 : 1024, most);
  Hooks hooks(lowering.graph, target, {"halve_rows", "halved_rows", "row_totals"}, static_cast<int>(threads));
  hooks.define("HELD", target.options.exact_shapes ? std::min(ceil_div(packets, threads), kMostHeldPackets) : 0);
  hooks.use_halves(shape);
  hooks.define("MATRIX_ROWS", shape.rows);
  hooks.define("MATRIX_DEPTH", shape.depth);
  hooks.fix_divisors(lowering.target.options.exact_shapes);
  hooks.define("ROW_SUM", static_cast<bool>(row_sum));
  add_item_store(hooks, "store_halves", rows.values, kItemWords);
  add_item_store(hooks, "store_factors", factors, 2);
  hooks.add_packet("left", matmul.inputs[kLeft], kHalvedPacket);
  if (row_sum) hooks.add_packet("row_sum_term", row_sum, kHalvedPacket);
  hooks.add_parameter("depth", depth);
  lowering.dispatches.push_back(hooks.finish(row_sum ? "halve_rows_norm" : "halve_rows", rows_of(matmul)));
}

// Whether no later dispatch has written what the rows were made from.
bool are_current(const PreparedRows& rows, std::span<const plan::Dispatch> dispatches) {
  const plan::Dispatch& own = dispatches[rows.dispatch];
  for (const plan::Dispatch& later : dispatches.subspan(rows.dispatch + 1)) {
    for (size_t i = 0; i < later.bindings.size(); ++i) {
      const ir::BufferId buffer = later.bindings[i].buffer;
      if (later.shader->writable[i] && std::ranges::count(own.bindings, buffer, &plan::Binding::buffer) > 0)
        return false;
    }
  }
  return true;
}

}  // namespace

bool rounds_to_bytes(const ir::Expr& quantized, const Target& target) {
  return target.options.rounds_activations && target.options.exact_shapes && target.capabilities.has_byte_products &&
         target.profile.threads_cooperate && size_of(quantized->dtype) == 2;
}

bool can_round_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target) {
  const auto decodes_to_bytes = [&](const ir::Expr& right) {
    return is_quantized_in_runs(right, kRoundedPacket, graph) && rounds_to_bytes(right, target) &&
           block_format_of(right, graph)->decoder() != "FP8";
  };
  return matmul.dims[kDepth] % kRoundedPacket == 0 &&
         4 * rounded_words(matmul) <= target.capabilities.max_binding_bytes &&
         std::all_of(matmul.inputs.begin() + kRight, matmul.inputs.end(), decodes_to_bytes);
}

PreparedRows prepare_rows(const ir::Node& matmul, Form form, Lowering& lowering) {
  const std::span<const ir::Expr> inputs = std::span(matmul.inputs).first(kRight);
  for (const PreparedRows& known : lowering.prepared) {
    if (known.form == form && known.depth == matmul.dims[kDepth] &&
        std::ranges::equal(known.inputs, inputs, ir::same) && are_current(known, lowering.dispatches)) {
      return known;
    }
  }
  PreparedRows rows{.form = form,
                    .inputs = {inputs.begin(), inputs.end()},
                    .depth = matmul.dims[kDepth],
                    .dispatch = lowering.dispatches.size()};
  form == Form::Halves ? add_halving(matmul, rows, lowering) : add_rounding(matmul, rows, lowering);
  if (lowering.prepared.size() == kRememberedRows) lowering.prepared.erase(lowering.prepared.begin());
  return lowering.prepared.emplace_back(std::move(rows));
}

void add_rounded_left(Hooks& hooks, const ir::Node& matmul, const ir::Expr& rounded) {
  hooks.add_code(fmt::format("fn rounded(i: u32) -> vec4u {{ return {}[i]; }}\n",
                             hooks.bind_for_reading(*rounded, kItemWords).name));
  hooks.add_parameter("packets", packets_of(matmul));
}

}  // namespace torchwick::kernels
