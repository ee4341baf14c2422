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
// Halving the rows ahead pays where many tiles read each of them. With exact shapes it also takes a norm's place.
constexpr int64_t kFewestHalvedColumns = 4096;
constexpr int64_t kShortestHalvedSide = 1024;
constexpr int64_t kMostHalvedBytes = 256 * kMiB;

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

// Past the last class, the count of rows decides how well the tiles fill the GPU.
int64_t rows_on_matrices(const ir::Node& node, int64_t rows, const Target& target) {
  const bool is_past_classes = !target.variants.rows && node.dims[kRows] > kRowClasses.back();
  return is_past_classes ? round_up(node.dims[kRows], 128) : usual_rows(rows);
}

std::optional<MatrixTiling> matrix_tiling(const ir::Node& node, const TiledMatmul& matmul, int64_t batch, int64_t rows,
                                          std::pair<int64_t, int64_t> splits, bool is_halved,
                                          const Lowering& lowering) {
  const Target& target = lowering.target;
  if (!may_use_matrices(node, node.inputs[kRight], target) || !matmul.suits_matrices()) return std::nullopt;
  const bool converts_left = !is_halved && !fits_f16(node.inputs[kLeft], lowering.graph);
  const bool converts_right = !fits_f16(node.inputs[kRight], lowering.graph);
  const MatrixWork work = {.batch = batch,
                           .rows = rows_on_matrices(node, rows, target),
                           .columns = node.dims[kColumns],
                           .depth = node.dims[kDepth],
                           .converted = (converts_left ? 1 : 0) + (converts_right ? 1 : 0),
                           .fewest_splits = splits.first,
                           .most_splits = splits.second};
  if (is_halved || matmul.gathers() || rows == kRowClasses.back()) return choose_matrix_tiling(work, target);
  const std::optional<Tile> tile = tile_for_short_matmul(rows, is_indexed(node.inputs[kRight]), target.capabilities);
  const int64_t enough = plain_splits(batch * usual_rows(rows) * work.columns, work.most_splits, target.profile);
  return tile ? std::optional(MatrixTiling{*tile, std::max(enough, work.fewest_splits)}) : std::nullopt;
}

// Both fit the specification's workgroup memory. Larger ones are no faster.
Tile byte_tile(int64_t rows, const Profile& profile) {
  return rows > 32 && profile.matvec_sums >= 32 ? Tile{64, 64, 64, 8, 4} : Tile{32, 64, 64, 4, 4};
}

}  // namespace

std::optional<PreparedRows::Form> form_of_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target) {
  if (!may_use_matrices(matmul, matmul.inputs[kRight], target)) {
    return can_round_rows(matmul, graph, target) ? std::optional(PreparedRows::Form::PacketsOfBytes) : std::nullopt;
  }
  if (matmul.inputs[kRowSum]) return PreparedRows::Form::Halves;
  const ir::Expr& left = matmul.inputs[kLeft];
  const int64_t depth = matmul.dims[kDepth];
  const int64_t bytes = 2 * matmul.dims[kBatch] * matmul.dims[kRows] * depth;
  const bool can = !target.capabilities.matrices->f32_operands && depth % 8 == 0 && runs_along_inner(left, depth) &&
                   bytes <= std::min(target.capabilities.max_binding_bytes, kMostHalvedBytes);
  // Decoding quantised weights bounds their tiles, whatever the rows are.
  const ir::Expr& right = matmul.inputs[kRight];
  if (is_indexed(right) || is_quantized_in_runs(right, ir::BlockFormat::kStrip, graph)) return std::nullopt;
  const bool is_wide = target.options.exact_shapes ? std::min(matmul.dims[kColumns], depth) >= kShortestHalvedSide
                                                   : matmul.dims[kColumns] >= kFewestHalvedColumns;
  const bool pays = is_wide && row_class(matmul.dims[kRows], target) > kRowClasses[3] && !fits_f16(left, graph);
  return can && pays ? std::optional(PreparedRows::Form::Halves) : std::nullopt;
}

void add_matmuls(const ir::Node& node, int64_t batch, int64_t rows, int64_t splits, Lowering& lowering,
                 const Gathered* gathered, const PreparedRows* prepared) {
  const Target& target = lowering.target;
  TiledMatmul matmul(node, splits, lowering, gathered);
  if (prepared != nullptr && prepared->form == PreparedRows::Form::PacketsOfBytes) {
    return matmul.add_bytes(byte_tile(rows, target.profile), *prepared);
  }
  if (const auto tiling = matrix_tiling(node, matmul, batch, rows, {splits, splits}, prepared != nullptr, lowering)) {
    return matmul.add_matrices(tiling->tile, *target.capabilities.matrices, prepared);
  }
  matmul.add_plain(fastest_tile(batch * splits, rows, node.dims[kColumns], target));
}

void lower_matmul(const ir::Node& whole, Lowering& lowering) {
  const std::optional<PreparedRows::Form> form = form_of_rows(whole, lowering.graph, lowering.target);
  const std::optional<PreparedRows> own_rows =
      form ? std::optional(prepare_rows(whole, *form, lowering)) : std::nullopt;
  const PreparedRows* prepared = own_rows ? &*own_rows : nullptr;
  const ir::Node node = prepared != nullptr && whole.inputs[kRowSum] ? with_loaded_sums(whole, prepared->sums) : whole;

  const bool indexed = is_indexed(node.inputs[kRight]);
  const int64_t batch = indexed ? kIndexedBatch : next_power_of_two(node.dims[kBatch]);
  int64_t rows = std::max(row_class(node.dims[kRows], lowering.target), kRowClasses[1]);
  if (indexed) rows = std::min(rows, kRowClasses[3]);
  const int64_t outputs = node.stores[0].place->count();
  const int64_t depth = node.dims[kDepth];
  const int64_t most = indexed ? 1 : std::clamp<int64_t>(depth / kShortestSplit, 1, kMostSplits);
  const std::optional<MatrixTiling> tiling =
      matrix_tiling(node, TiledMatmul(node, 1, lowering), batch, rows, {1, most}, prepared != nullptr, lowering);
  const int64_t wanted =
      tiling ? tiling->splits
             : plain_splits(batch * usual_rows(rows) * node.dims[kColumns], most, lowering.target.profile);
  const int64_t splits = ceil_div(depth, split_span(depth, wanted));
  // Past the last class, there may be too many rows for the splits' sums to fit a binding.
  if (splits == 1 || 4 * splits * outputs > std::min(lowering.target.capabilities.max_binding_bytes, 64 * kMiB)) {
    return add_matmuls(node, batch, rows, 1, lowering, nullptr, prepared);
  }

  const ir::Expr partial = lowering.graph.add_temporary(ir::DType::F32, splits * outputs);
  ir::Node first = node;
  first.stores[0] = {partial, ir::result(kRight, ir::DType::F32)};
  add_matmuls(first, batch, rows, splits, lowering, nullptr, prepared);
  lower_sum_of_splits(node.stores[0], partial, lowering, node.dims[kColumns] % 4 == 0);
}

}  // namespace torchwick::kernels
