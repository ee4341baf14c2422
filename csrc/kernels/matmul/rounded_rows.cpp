#include "kernels/matmul/rounded_rows.h"

#include <fmt/format.h>

#include <algorithm>

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

constexpr int kItemWords = 4;

int64_t rows_of(const ir::Node& node) { return node.dims[kBatch] * node.dims[kRows]; }

int64_t packets_of(const ir::Node& node) { return rows_of(node) * node.dims[kDepth] / kRoundedPacket; }

int64_t rounded_words(const ir::Node& node) { return kItemWords * (3 * packets_of(node) + rows_of(node)); }

}  // namespace

bool rounds_to_bytes(const ir::Expr& quantized, const Target& target) {
  return target.options.rounds_activations && target.options.exact_shapes && target.capabilities.has_byte_products &&
         target.profile.threads_cooperate && size_of(quantized->dtype) == 2;
}

bool can_round_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target) {
  const auto decodes_to_bytes = [&](const ir::Expr& right) {
    return is_quantized_in_runs(right, kRoundedPacket, graph) && rounds_to_bytes(right, target) &&
           graph.buffers[right->buffer].format->decoder() != "FP8";
  };
  return matmul.dims[kDepth] % kRoundedPacket == 0 &&
         4 * rounded_words(matmul) <= target.capabilities.max_binding_bytes &&
         std::all_of(matmul.inputs.begin() + kRight, matmul.inputs.end(), decodes_to_bytes);
}

ir::Expr add_rounding(const ir::Node& matmul, Lowering& lowering) {
  const ir::Expr& row_sum = matmul.inputs[kRowSum];
  ir::Expr rounded = lowering.graph.add_temporary(ir::DType::I32, rounded_words(matmul));
  const int threads = row_sum ? 256 : 32;
  Hooks hooks(lowering.graph, lowering.target, {"round_rows"}, threads);
  hooks.fix_divisors(true);
  hooks.define("ROW_SUM", static_cast<bool>(row_sum));
  hooks.add_code(fmt::format("fn store_rounded(i: u32, item: vec4u) {{ {}[i] = item; }}\n",
                             hooks.bind_for_writing(*rounded, kItemWords, false).name));
  hooks.add_packet("left", matmul.inputs[kLeft], ir::BlockFormat::kStrip);
  if (row_sum) hooks.add_packet("row_sum_term", row_sum, kRoundedPacket);
  hooks.add_parameter("packets", packets_of(matmul));
  hooks.add_parameter("row_packets", matmul.dims[kDepth] / kRoundedPacket);
  lowering.dispatches.push_back(hooks.finish(row_sum ? "round_rows_norm" : "round_rows",
                                             row_sum ? rows_of(matmul) : ceil_div(packets_of(matmul), threads)));
  return rounded;
}

void add_rounded_left(Hooks& hooks, const ir::Node& matmul, const ir::Expr& rounded) {
  hooks.add_code(fmt::format("fn rounded(i: u32) -> vec4u {{ return {}[i]; }}\n",
                             hooks.bind_for_reading(*rounded, kItemWords).name));
  hooks.add_parameter("packets", packets_of(matmul));
}

}  // namespace torchwick::kernels
