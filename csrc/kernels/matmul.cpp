#include <algorithm>

#include "kernels/tiled_product.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

// About what a large GPU needs to be busy.
constexpr int64_t kEnoughOutputs = 2 * kMiB;
constexpr int64_t kShortestSplit = 128;
constexpr int64_t kMostSplits = 16;
// The number of experts' tiles varies with the tokens, and is always plenty.
constexpr int64_t kIndexedBatch = 256;

// From sizes alone, never from timing: splitting changes the order of a sum.
int64_t choose_splits(int64_t outputs, int64_t depth, const Capabilities& capabilities) {
  if (capabilities.software) return 1;
  const int64_t wanted =
      std::clamp<int64_t>(std::min(kEnoughOutputs / outputs, depth / kShortestSplit), 1, kMostSplits);
  return ceil_div(depth, split_span(depth, wanted));
}

// Converting operands takes many threads; without that, fewer subgroups with more matrices each are faster.
Tile matrix_tile(int64_t rows, const TiledProduct& product, const Capabilities& capabilities) {
  const auto fits = [&](const Tile& tile) {
    return matrix_workgroup_bytes(tile, capabilities.matrix_size) <= capabilities.max_workgroup_bytes;
  };
  if (rows == kRowClasses.back() && !product.converts()) {
    const Tile deep = {128, 128, 64, 4, 4};
    return product.both_along_depth() && fits(deep) ? deep : Tile{128, 128, 32, 4, 4};
  }
  const Tile tile = rows <= 32 ? Tile{32, 128, 64, 2, 1} : Tile{std::min<int64_t>(rows, 128), 128, 64, 2, 2};
  return fits(tile) ? tile : Tile{64, 128, 32, 2, 2};
}

void add_products(const ir::Node& node, int64_t batch, int64_t rows, int64_t splits, Lowering& lowering) {
  const Target& target = lowering.target;
  TiledProduct product(node, splits, lowering);
  if (may_use_matrices(node, node.inputs[kRight], target.capabilities) && product.suits_matrices()) {
    return product.add_matrices(matrix_tile(rows, product, target.capabilities));
  }
  const std::vector<Tile> tiles = tiles_for(target.capabilities);
  product.add_plain(tiles.at(target.choose_tile ? target.choose_tile(batch * splits, rows, node.dims[kColumns]) : 0));
}

}  // namespace

void lower_matmul(const ir::Node& node, Lowering& lowering) {
  const bool indexed = is_indexed(node.inputs[kRight]);
  const int64_t batch = indexed ? kIndexedBatch : next_power_of_two(node.dims[kBatch]);
  int64_t rows = std::max(row_class(node.dims[kRows], lowering.target), kRowClasses[1]);
  if (indexed) rows = std::min(rows, kRowClasses[3]);
  const int64_t outputs = node.stores[0].place->count();
  const int64_t splits =
      indexed ? 1 : choose_splits(batch * rows * node.dims[kColumns], node.dims[kDepth], lowering.target.capabilities);
  // Past the last class, there may be too many rows for the splits' sums to fit a binding.
  if (splits == 1 || 4 * splits * outputs > std::min(lowering.target.capabilities.max_binding_bytes, 64 * kMiB)) {
    return add_products(node, batch, rows, 1, lowering);
  }

  const ir::Expr partial = lowering.graph.add_temporary(ir::DType::F32, splits * outputs);
  ir::Node first = node;
  first.stores[0] = {partial, ir::result(kRight, ir::DType::F32)};
  add_products(first, batch, rows, splits, lowering);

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
