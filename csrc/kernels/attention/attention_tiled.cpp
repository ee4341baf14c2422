#include <algorithm>
#include <bit>

#include "kernels/attention/attention_splits.h"
#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;

constexpr int64_t kRows = 64;
// The keys that the plain kernel and the matrix kernel take at once. The second is faster with few registers.
constexpr int64_t kPlainKeys = 64;
constexpr int64_t kMatrixKeys = 16;
// What the plain kernel needs with steps of 16 and of 32.
constexpr int64_t kShortStepBytes = 32 * kKiB;
constexpr int64_t kLongStepBytes = 40 * kKiB;
// With fewer keys than this to a split, joining the splits costs more than it saves.
constexpr int64_t kShortestSpan = 1024;

void finish(const ir::Node& node, const AttentionSplits& splits, Hooks& hooks, int packet, std::string name) {
  hooks.define("ROWS", kRows);
  hooks.add_raw_packet("_query", node.inputs[kQuery], packet);
  splits.add_keys(hooks, packet, packet);
  add_row_blocks(hooks, node, kRows);
  splits.add_dispatch(hooks, std::move(name));
}

void add_plain(const ir::Node& node, const AttentionSplits& splits, const ir::Expr& skipped, Lowering& lowering) {
  const int64_t columns_each = next_power_of_two(ceil_div(node.dims[kValueDepth], 64));
  constexpr int kThreads = 256;
  const bool long_steps =
      lowering.target.capabilities.max_workgroup_bytes >= kLongStepBytes && node.dims[kDepth] % 32 == 0;
  const int64_t step = long_steps ? 32 : 16;
  const int64_t value_keys = 2 * step / columns_each;

  Hooks hooks(lowering.graph, lowering.target,
              {"attention_tiled", "attention_rows", "attention_keys", "attention_store"}, kThreads);
  hooks.define("STEP", step);
  hooks.define("UNROLL", skipped ? 1 : lowering.target.profile.attention_unroll);
  hooks.define("ROWS_EACH", kRows * 16 / kThreads);
  hooks.define("COLUMNS_EACH", columns_each);
  hooks.define("VALUE_KEYS", value_keys);
  hooks.define("QUERY_LOADS", kRows * step / 4 / kThreads);
  hooks.define("KEY_LOADS", kPlainKeys * step / 4 / kThreads);
  hooks.define("VALUE_LOADS", value_keys * columns_each * 16 / kThreads);
  hooks.define("ONLY_SKIPPED", static_cast<bool>(skipped));
  splits.add_stores(hooks);
  hooks.write_stores();
  if (skipped) hooks.add_value("skipped", skipped);
  finish(node, splits, hooks, 4, skipped ? "attention_skipped" : "attention_tiled");
}

int64_t matrix_workgroup_bytes(const ir::Node& node) {
  const auto halves = [](int64_t rows, int64_t length) { return rows * (2 * length + 16); };
  const int64_t tiles = halves(kMatrixKeys, node.dims[kDepth]) + halves(kMatrixKeys, node.dims[kValueDepth]) +
                        halves(kRows, 2 * kMatrixKeys) + halves(kRows, kMatrixKeys);
  return std::max(tiles, halves(kRows, node.dims[kDepth])) + kKiB;
}

// The kernel takes square matrices of f16, and each thread takes eight or more scores of a row.
bool suits_matrices(const ir::Node& node, const Capabilities& capabilities) {
  const MatrixShape& shape = *capabilities.matrices;
  const bool square = shape.rows == shape.columns && shape.rows == shape.depth;
  // GPUs with several sizes of subgroup, such as AMD's, run out of registers sooner.
  const int64_t longest_head = shape.sets_subgroup_size ? 128 : 256;
  return square && !shape.f32_operands && !shape.is_emulated && shape.subgroup_size >= shape.rows &&
         kMatrixKeys * shape.rows >= int64_t{8} * shape.subgroup_size && node.dims[kValueDepth] % kMatrixKeys == 0 &&
         std::max(node.dims[kDepth], node.dims[kValueDepth]) <= longest_head &&
         matrix_workgroup_bytes(node) <= capabilities.max_workgroup_bytes;
}

void add_matrices(const ir::Node& node, const AttentionSplits& splits, const MatrixShape& shape, Lowering& lowering) {
  const int64_t size = shape.rows;
  const auto sharers = static_cast<unsigned>(shape.subgroup_size / size);
  const auto threads = static_cast<int>(kRows * sharers);
  const auto is_half = [&](Input input) { return fits_f16(node.inputs[input], lowering.graph); };
  const bool checked = !is_half(kQuery) || !is_half(kKey) || !is_half(kValue);

  Hooks hooks(lowering.graph, lowering.target,
              {"attention_matrices", "attention_rows", "attention_keys", "attention_store"}, threads);
  hooks.use_matrices(shape);
  hooks.define("KEY_MATRICES", kMatrixKeys / size);
  hooks.define("DEPTH_MATRICES", node.dims[kDepth] / size);
  hooks.define("VALUE_TILES", node.dims[kValueDepth] / kMatrixKeys);
  hooks.define("KEY_LOADS", ceil_div(kMatrixKeys * node.dims[kDepth] / 8, threads));
  hooks.define("VALUE_LOADS", ceil_div(kMatrixKeys * node.dims[kValueDepth] / 8, threads));
  hooks.define("SHUFFLES", std::countr_zero(sharers));
  hooks.define("EIGHTHS", kMatrixKeys / sharers / 8);
  hooks.define("PLAIN", !node.inputs[kMask] && !node.inputs[kScore]);
  hooks.define("CHECKED", checked);
  splits.add_stores(hooks);
  const ir::Expr skipped = checked ? add_skipped_flags(hooks, lowering.graph, splits.workgroups()) : ir::Expr();
  hooks.write_stores();
  finish(node, splits, hooks, 8, "attention_matrices");
  if (checked) add_plain(node, splits, skipped, lowering);
}

}  // namespace

bool runs_as_tiles(const ir::Node& attention, const Target& target) {
  const Capabilities& capabilities = target.capabilities;
  const auto& dims = attention.dims;
  if (!target.profile.threads_cooperate || capabilities.max_workgroup_bytes < kShortStepBytes) return false;
  return dims[kQueries] > 1 && row_class(dims[kQueries], target) > kRowClasses[1] &&
         dims[kDepth] % kTiledDepthUnit == 0 && dims[kValueDepth] <= kMostTiledValueDepth;
}

void lower_attention_tiled(const ir::Node& node, Lowering& lowering) {
  const std::optional<MatrixShape>& shape = lowering.target.capabilities.matrices;
  const AttentionSplits splits(node, row_block_count(node, kRows), kShortestSpan, lowering);
  if (shape && may_use_matrices(node, node.inputs[kKey], lowering.target) &&
      suits_matrices(node, lowering.target.capabilities)) {
    add_matrices(node, splits, *shape, lowering);
  } else {
    add_plain(node, splits, {}, lowering);
  }
  splits.add_merge();
}

}  // namespace torchwick::kernels
