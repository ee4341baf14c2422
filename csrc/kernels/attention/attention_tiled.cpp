#include <algorithm>
#include <bit>
#include <iterator>
#include <numeric>
#include <optional>
#include <vector>

#include "kernels/attention/attention_splits.h"
#include "kernels/attention/staging.h"
#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;

// The keys that the plain kernel takes at once.
constexpr int64_t kPlainKeys = 64;
// What the plain kernel needs with steps of 16 and of 32.
constexpr int64_t kShortStepBytes = 32 * kKiB;
constexpr int64_t kLongStepBytes = 40 * kKiB;
// The kernel for skipped blocks rarely has work, so it is made to be quick to compile and to start.
constexpr int64_t kRedoneRows = 32;
constexpr int64_t kRedoingWorkgroups = 128;
// With fewer keys than this to a split, joining the splits costs more than it saves.
constexpr int64_t kShortestSpan = 1024;

// The more scores a tile has, the less its barriers and the wait for its keys count.
constexpr MatrixTiling kMatrixTilings[] = {{128, 32, 2, 2}, {128, 16}, {64, 16}, {32, 16}, {16, 16}};

// The workgroups of a matrix kernel that left their rows to the plain one.
struct Skipped {
  ir::Expr flags;
  int64_t block_rows;
};

int64_t plain_columns_each(const ir::Node& node) { return next_power_of_two(ceil_div(node.dims[kValueDepth], 64)); }

int64_t plain_rows(const ir::Node& node, const Profile& profile) {
  // They bound a thread's quads of outputs.
  const bool few = has_few_registers(profile);
  return 16 * std::clamp<int64_t>((few ? 4 : 16) / plain_columns_each(node), 1, few ? 2 : 4);
}

void add_plain(const ir::Node& node, const AttentionSplits& splits, const std::optional<Skipped>& skipped,
               Lowering& lowering) {
  constexpr int kThreads = 256;
  const int64_t columns_each = plain_columns_each(node);
  const int64_t rows =
      std::gcd(plain_rows(node, lowering.target.profile), skipped ? std::gcd(skipped->block_rows, kRedoneRows) : 0);
  const bool long_steps = lowering.target.capabilities.max_workgroup_bytes >= kLongStepBytes &&
                          node.dims[kDepth] % 32 == 0 && !has_few_registers(lowering.target.profile);
  const int64_t step = long_steps ? 32 : 16;
  const int64_t value_keys = 2 * step / columns_each;

  Hooks hooks(lowering.graph, lowering.target,
              {"attention_tiled", "attention_rows", "attention_masks", "attention_keys", "attention_store"}, kThreads);
  hooks.define("STEP", step);
  hooks.define("UNROLL", skipped ? 1 : lowering.target.profile.attention_unroll);
  hooks.define("ROWS_EACH", rows * 16 / kThreads);
  hooks.define("COLUMNS_EACH", columns_each);
  hooks.define("VALUE_KEYS", value_keys);
  hooks.define("QUERY_LOADS", ceil_div(rows * step / 4, kThreads));
  hooks.define("KEY_LOADS", kPlainKeys * step / 4 / kThreads);
  hooks.define("VALUE_LOADS", value_keys * columns_each * 16 / kThreads);
  hooks.define("ONLY_SKIPPED", skipped.has_value());
  splits.add_stores(hooks, true);
  hooks.write_stores();
  hooks.add_raw_packet("_query", node.inputs[kQuery], 4);
  splits.add_row_keys(hooks, 4, 4);
  if (!skipped) return splits.add_row_dispatch(hooks, "attention_tiled", rows);
  hooks.add_value("skipped", skipped->flags);
  hooks.add_parameter("matrix_rows", skipped->block_rows);
  hooks.add_parameter("matrix_blocks", ceil_div(node.dims[kGroup] * node.dims[kQueries], skipped->block_rows));
  hooks.add_parameter("workgroups", kRedoingWorkgroups);
  splits.add_row_dispatch(hooks, "attention_skipped", rows, kRedoingWorkgroups);
}

int64_t key_slice(const ir::Node& node, const MatrixTiling& tiling, const MatrixShape& shape) {
  return round_up(ceil_div(node.dims[kDepth], tiling.slices), tiling.rounds * shape.depth);
}

int64_t matrix_workgroup_bytes(const ir::Node& node, const MatrixTiling& tiling, const MatrixShape& shape) {
  const int64_t depth = tiling.slices * key_slice(node, tiling, shape);
  const int64_t value_depth = round_up(node.dims[kValueDepth], tiling.slices * tiling.across * shape.columns);
  const int64_t tiles = staged_bytes(tiling.tile, depth) + staged_bytes(tiling.tile, value_depth) +
                        staged_bytes(tiling.slices * tiling.rows, 2 * tiling.tile) +
                        staged_bytes(tiling.rows, tiling.tile);
  return std::max(tiles, staged_bytes(tiling.rows, depth / tiling.rounds));
}

// The kernel takes matrices of f16, and loads eight elements at once.
std::optional<MatrixTiling> choose_matrix_tiling(const ir::Node& node, const Target& target) {
  const Capabilities& capabilities = target.capabilities;
  if (!capabilities.matrices || !may_use_matrices(node, node.inputs[kKey], target)) return std::nullopt;
  const MatrixShape& shape = *capabilities.matrices;
  if (shape.f32_operands || node.dims[kDepth] % 8 != 0 || node.dims[kValueDepth] % 8 != 0) return std::nullopt;

  const int64_t depth = std::max(node.dims[kDepth], node.dims[kValueDepth]);
  std::vector<MatrixTiling> candidates(std::begin(kMatrixTilings), std::end(kMatrixTilings));
  // With short heads, the softmax is most of the work. Two smaller workgroups can overlap it with the matmuls.
  if (depth <= 64) candidates[0].rows /= 2;
  const auto bytes = [&](const MatrixTiling& tiling) { return matrix_workgroup_bytes(node, tiling, shape); };
  return first_that_fits(candidates, depth, 1, bytes, shape, target);
}

void add_matrices(const ir::Node& node, const AttentionSplits& splits, const MatrixTiling& tiling,
                  const MatrixShape& shape, Lowering& lowering) {
  const int threads = threads_of(tiling, shape);
  const auto sharers =
      std::min<int64_t>({threads / tiling.rows, tiling.tile / 8, lowering.target.capabilities.min_subgroup_size});
  const int64_t slice = key_slice(node, tiling, shape);
  const int64_t value_matrices = ceil_div(node.dims[kValueDepth], tiling.slices * tiling.across * shape.columns);
  const auto loads = [&](int64_t rows, int64_t part) { return ceil_div(rows * tiling.slices * part / 8, threads); };
  const auto is_half = [&](Input input) { return fits_f16(node.inputs[input], lowering.graph); };
  const bool checked = !is_half(kQuery) || !is_half(kKey) || !is_half(kValue);

  Hooks hooks(lowering.graph, lowering.target,
              {"attention_matrices", "attention_staging", "attention_rows", "attention_masks", "attention_keys",
               "attention_store"},
              threads);
  hooks.use_matrices(shape);
  define_slices(hooks, tiling, slice, shape);
  // The matmuls of the largest tile end before its keys arrive, and no second workgroup fills that wait.
  hooks.define("STAGES_FIRST", tiling.across == 1 || tiling.rows < kMatrixTilings[0].rows);
  hooks.define("ACROSS", tiling.across);
  hooks.define("KEY_MATRICES", tiling.tile / tiling.across / shape.columns);
  hooks.define("KEY_STEPS", tiling.tile / shape.depth);
  hooks.define("VALUE_MATRICES", value_matrices);
  hooks.define("VALUE_TILES", ceil_div(tiling.across * value_matrices * shape.columns, tiling.tile));
  hooks.define("QUERY_LOADS", loads(tiling.rows, slice / tiling.rounds));
  hooks.define("KEY_LOADS", loads(tiling.tile, slice));
  hooks.define("VALUE_LOADS", loads(tiling.tile, tiling.across * value_matrices * shape.columns));
  hooks.define("SHUFFLES", std::countr_zero(static_cast<uint64_t>(sharers)));
  hooks.define("EIGHTHS", tiling.tile / sharers / 8);
  hooks.define("PLAIN", !node.inputs[kMask] && !node.inputs[kScore]);
  hooks.define("CHECKED", checked);
  splits.add_stores(hooks, true);
  const ir::Expr flags = checked ? add_skipped_flags(hooks, lowering.graph, splits.workgroups()) : ir::Expr();
  hooks.write_stores();
  hooks.add_raw_packet("_query", node.inputs[kQuery], 8);
  hooks.define("HALVES", splits.add_row_keys(hooks, 8, 8));
  splits.add_row_dispatch(hooks, "attention_matrices", tiling.rows);
  if (checked) add_plain(node, splits, Skipped{flags, tiling.rows}, lowering);
}

}  // namespace

bool runs_as_tiles(const ir::Node& attention, const Target& target) {
  const int64_t queries = attention.dims[kQueries];
  if (!target.profile.threads_cooperate || target.capabilities.max_workgroup_bytes < kShortStepBytes) return false;
  return queries > 1 && row_class(queries, target) > kRowClasses[1];
}

void lower_attention_tiled(const ir::Node& node, Lowering& lowering) {
  const std::optional<MatrixShape>& shape = lowering.target.capabilities.matrices;
  const std::optional<MatrixTiling> tiling = choose_matrix_tiling(node, lowering.target);
  const int64_t rows = tiling ? tiling->rows : plain_rows(node, lowering.target.profile);
  const AttentionSplits splits(node, row_block_count(node, rows), kShortestSpan, lowering);
  if (shape && tiling) {
    add_matrices(node, splits, *tiling, *shape, lowering);
  } else {
    add_plain(node, splits, std::nullopt, lowering);
  }
  splits.add_merge();
}

}  // namespace torchwick::kernels
