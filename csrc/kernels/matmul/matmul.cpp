#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/matmul/matrix_tiles.h"
#include "kernels/matmul/rounded_rows.h"
#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

constexpr int64_t kOutputsAThread = 32;
constexpr int64_t kShortestSplit = 128;
constexpr int64_t kMostSplits = 16;
// The number of experts' tiles varies with the tokens, and is always plenty.
constexpr int64_t kIndexedBatch = 256;
// Halving the rows ahead pays where many tiles read each of them. With exact shapes it also takes a norm's place, and
// all matmuls of one input share it.
constexpr int64_t kFewestHalvedColumns = 2048;
constexpr int64_t kShortestHalvedDepth = 512;
// Only tall tiles gain from streaming past plain weights. A short prompt fills a GPU with them if it has so many
// outputs, or so many weights to split.
constexpr int64_t kManyStreamedOutputs = 2304 * kKiB;
constexpr int64_t kManyStreamedWeights = 24 * kMiB;
constexpr int64_t kMostHalvedBytes = 256 * kMiB;
constexpr int64_t kMostPartialBytes = 64 * kMiB;
constexpr size_t kMostEpilogueBuffers = 5;

ir::Node with_loaded_sums(ir::Node node, const ir::Expr& sums) {
  const ir::Expr each = reindex(sums, {ir::repeating(sums->count(), node.dims[kColumns], 1)});
  node.inputs[kRowSum] = {};
  node.stores[0].value = rewrite(node.stores[0].value, [&](const ir::Expr& term) {
    return term->kind == ir::Term::Kind::Result && term->slot == kRowSum ? each : term;
  });
  return node;
}

// From sizes alone, never from timing: splitting changes the order of a sum.
int64_t plain_splits(int64_t outputs, int64_t most, const Profile& profile) {
  return std::clamp<int64_t>(kOutputsAThread * profile.busy_threads / outputs, 1, most);
}

// The fourth class starts at a third of its rows, and so counts as if it had half.
int64_t usual_rows(int64_t rows) { return rows == kRowClasses[3] ? rows / 2 : rows; }

// A plan for one size has tiles for that. So has one past the last class, where the count of rows decides how well the
// tiles fill the GPU. Most of the fourth class fits one tile.
int64_t rows_on_matrices(const ir::Node& node, int64_t rows, const Target& target) {
  if (!target.variants.rows && target.options.has_one_size) return node.dims[kRows];
  if (!target.variants.rows && node.dims[kRows] > kRowClasses.back()) return round_up(node.dims[kRows], 128);
  return rows == kRowClasses[3] ? kTallestStagedTile : rows;
}

std::optional<MatrixTiling> matrix_tiling(const ir::Node& node, int64_t batch, int64_t rows, int64_t most_splits,
                                          bool is_halved, Lowering& lowering) {
  const Target& target = lowering.target;
  const ir::Expr& right = node.inputs[kRight];
  const TiledMatmul tiled(node, 1, lowering);
  if (!may_use_matrices(node, right, target) || !tiled.suits_matrices()) return std::nullopt;
  const bool converts_left = !is_halved && !fits_f16(node.inputs[kLeft], lowering.graph);
  const bool converts_right = !fits_f16(right, lowering.graph);
  const MatrixWork work = {.batch = batch,
                           .rows = rows_on_matrices(node, rows, target),
                           .columns = node.dims[kColumns],
                           .depth = node.dims[kDepth],
                           .converted = (converts_left ? 1 : 0) + (converts_right ? 1 : 0),
                           .fewest_splits = 1,
                           .most_splits = most_splits,
                           .can_stream = is_halved && (batch == 1 || is_indexed(right)),
                           .runs_along_depth = tiled.runs_along_depth(),
                           .has_quantized_weights = block_format_of(right, lowering.graph) != nullptr};
  return choose_matrix_tiling(work, target);
}

}  // namespace

std::optional<PreparedRows::Form> form_of_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target) {
  const ir::Expr& left = matmul.inputs[kLeft];
  const ir::Expr& right = matmul.inputs[kRight];
  if (!may_use_matrices(matmul, right, target)) {
    return can_round_rows(matmul, graph, target) ? std::optional(PreparedRows::Form::PacketsOfBytes) : std::nullopt;
  }
  if (matmul.inputs[kRowSum]) return PreparedRows::Form::Halves;
  const MatrixShape& shape = *target.capabilities.matrices;
  const int64_t depth = matmul.dims[kDepth];
  const int64_t bytes = 2 * round_up(matmul.dims[kBatch] * matmul.dims[kRows], shape.rows) * depth;
  const bool can = !shape.f32_operands && depth % shape.depth == 0 && runs_along_inner(left, depth) &&
                   (!is_indexed(right) || matmul.dims[kRows] % shape.rows == 0) &&
                   bytes <= std::min(target.capabilities.max_binding_bytes, kMostHalvedBytes);
  const bool is_wide = target.options.exact_shapes || matmul.dims[kColumns] >= kFewestHalvedColumns;
  const int64_t rows = rows_on_matrices(matmul, row_class(matmul.dims[kRows], target), target);
  const int64_t columns = matmul.dims[kColumns];
  const bool is_large = block_format_of(right, graph) != nullptr || rows * columns >= kManyStreamedOutputs ||
                        columns * depth >= kManyStreamedWeights;
  const bool is_tall = rows > (is_large ? kTallestStagedTile : kRowClasses[4]);
  const bool is_reused = is_wide && is_tall && depth >= kShortestHalvedDepth && !is_indexed(right);
  // Where the weights need no test either, halving takes the place of the dispatch for skipped tiles.
  const bool pays = is_reused || may_trust_range(right, graph, target);
  return can && pays ? std::optional(PreparedRows::Form::Halves) : std::nullopt;
}

void lower_matmul(const ir::Node& whole, Lowering& lowering) {
  const Target& target = lowering.target;
  const std::optional<PreparedRows::Form> form = form_of_rows(whole, lowering.graph, target);
  const std::optional<PreparedRows> own_rows =
      form ? std::optional(prepare_rows(whole, *form, lowering)) : std::nullopt;
  const PreparedRows* prepared = own_rows ? &*own_rows : nullptr;
  ir::Node node = prepared != nullptr && whole.inputs[kRowSum] ? with_loaded_sums(whole, prepared->sums) : whole;

  const bool indexed = is_indexed(node.inputs[kRight]);
  const int64_t batch = indexed ? kIndexedBatch : next_power_of_two(node.dims[kBatch]);
  int64_t rows = std::max(row_class(node.dims[kRows], target), kRowClasses[1]);
  if (indexed) rows = std::min(rows, kRowClasses[3]);
  const int64_t depth = node.dims[kDepth];
  const int64_t fitting = std::min(target.capabilities.max_binding_bytes, kMostPartialBytes) /
                          (4 * batch * std::max(rows, node.dims[kRows]) * node.dims[kColumns]);
  const int64_t most = indexed ? 1 : std::clamp<int64_t>(std::min(depth / kShortestSplit, fitting), 1, kMostSplits);
  const ir::Store store = node.stores[0];
  ir::Node bare = node;
  bare.stores[0] = {store.place, ir::result(kRight, ir::DType::F32)};
  const std::optional<MatrixTiling> tiling = matrix_tiling(bare, batch, rows, most, prepared != nullptr, lowering);
  const int64_t wanted =
      tiling ? tiling->splits : plain_splits(batch * usual_rows(rows) * node.dims[kColumns], most, target.profile);
  const int64_t splits = ceil_div(depth, split_span(depth, wanted, tiling ? tiling->tile.step : 1));

  const ir::Node epilogue{.family = ir::Family::Map, .dims = {}, .inputs = {store.value}, .stores = {}};
  // A long epilogue is faster with a map's many threads, and may leave the matrix kernel too few bindings.
  const bool is_crowded =
      tiling && fitting > 0 &&
      (epilogue.reads().size() > kMostEpilogueBuffers || !TiledMatmul(node, splits, lowering).suits_matrices());
  const ir::Expr partial = splits > 1 || is_crowded
                               ? lowering.graph.add_temporary(ir::DType::F32, splits * store.place->count())
                               : ir::Expr();
  if (partial) node.stores[0] = {partial, ir::result(kRight, ir::DType::F32)};
  TiledMatmul(node, splits, lowering).add(batch, rows, tiling ? std::optional(tiling->tile) : std::nullopt, prepared);
  if (partial) lower_sum_of_splits(store, partial, lowering, node.dims[kColumns] % 4 == 0);
}

}  // namespace torchwick::kernels
