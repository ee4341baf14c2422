#include <algorithm>

#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

constexpr int64_t kOutputsAThread = 32;
constexpr int64_t kShortestSplit = 128;
constexpr int64_t kMostSplits = 16;
// The number of experts' tiles varies with the tokens, and is always plenty.
constexpr int64_t kIndexedBatch = 256;

// From sizes alone, never from timing: splitting changes the order of a sum.
int64_t choose_splits(int64_t outputs, int64_t depth, const Profile& profile) {
  const int64_t enough = kOutputsAThread * profile.busy_threads;
  const int64_t wanted = std::clamp<int64_t>(std::min(enough / outputs, depth / kShortestSplit), 1, kMostSplits);
  return ceil_div(depth, split_span(depth, wanted));
}

// The fastest first. The last fits the specification's workgroup memory, unless its operands are f32.
std::vector<Tile> matrix_tiles(int64_t rows, bool is_indexed, const TiledMatmul& matmul, const MatrixShape& shape) {
  // So many rows and columns give each of a subgroup's threads kOutputsAThread sums.
  const int64_t own_rows = shape.subgroup_size >= 32 ? 32 : 16;
  const int64_t own_columns = kOutputsAThread * shape.subgroup_size / own_rows;
  const Tile modest = {std::min<int64_t>(rows, 64), 64, 32, own_rows / shape.rows, own_columns / shape.columns};
  if (shape.rows != 16 || shape.columns != 16 || shape.subgroup_size != 32 || shape.f32_operands) return {modest};

  // Converting operands takes many threads; without that, fewer subgroups with more matrices each are faster.
  if (rows == kRowClasses.back() && !matmul.converts()) {
    return {{128, 128, matmul.both_along_depth() ? 64 : 32, 4, 4}, {128, 128, 32, 4, 4}, modest};
  }
  if (rows <= 32) return {{32, 128, 64, is_indexed ? 2 : 1, 1}, {64, 128, 32, 2, 2}, modest};
  return {rows <= 64 ? Tile{64, 256, 64, 2, 2} : Tile{128, 128, 64, 2, 2}, {64, 128, 32, 2, 2}, modest};
}

}  // namespace

void add_matmuls(const ir::Node& node, int64_t batch, int64_t rows, int64_t splits, Lowering& lowering,
                 const Gathered* gathered) {
  const Target& target = lowering.target;
  const std::optional<MatrixShape>& shape = target.capabilities.matrices;
  TiledMatmul matmul(node, splits, lowering, gathered);
  if (shape && may_use_matrices(node, node.inputs[kRight], target) && matmul.suits_matrices()) {
    for (const Tile& tile : matrix_tiles(rows, is_indexed(node.inputs[kRight]), matmul, *shape)) {
      if (matrix_workgroup_bytes(tile, *shape) <= target.capabilities.max_workgroup_bytes) {
        return matmul.add_matrices(tile, *shape);
      }
    }
  }
  matmul.add_plain(fastest_tile(batch * splits, rows, node.dims[kColumns], target));
}

void lower_matmul(const ir::Node& node, Lowering& lowering) {
  const bool indexed = is_indexed(node.inputs[kRight]);
  const int64_t batch = indexed ? kIndexedBatch : next_power_of_two(node.dims[kBatch]);
  int64_t rows = std::max(row_class(node.dims[kRows], lowering.target), kRowClasses[1]);
  if (indexed) rows = std::min(rows, kRowClasses[3]);
  const int64_t outputs = node.stores[0].place->count();
  // The fourth class starts at a third of its rows, and so splits as if it had half.
  const int64_t usual_rows = rows == kRowClasses[3] ? rows / 2 : rows;
  const int64_t splits =
      indexed ? 1 : choose_splits(batch * usual_rows * node.dims[kColumns], node.dims[kDepth], lowering.target.profile);
  // Past the last class, there may be too many rows for the splits' sums to fit a binding.
  if (splits == 1 || 4 * splits * outputs > std::min(lowering.target.capabilities.max_binding_bytes, 64 * kMiB)) {
    return add_matmuls(node, batch, rows, 1, lowering);
  }

  const ir::Expr partial = lowering.graph.add_temporary(ir::DType::F32, splits * outputs);
  ir::Node first = node;
  first.stores[0] = {partial, ir::result(kRight, ir::DType::F32)};
  add_matmuls(first, batch, rows, splits, lowering);

  ir::Expr total;
  for (int64_t split = 0; split < splits; ++split) {
    const ir::Expr part = reindex(partial, {ir::Layout::contiguous(outputs, split * outputs)});
    total = total ? total + part : part;
  }
  ir::Store store = node.stores[0];
  store.value =
      rewrite(store.value, [&](const ir::Expr& term) { return term->kind == ir::Term::Kind::Result ? total : term; });
  lower_map(ir::map(std::move(store)), lowering, node.dims[kColumns] % 4 == 0);
}

}  // namespace torchwick::kernels
