#include <fmt/format.h>

#include "kernels/hooks.h"
#include "kernels/indexed.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

// These follow from the skeleton's 16 x 16 threads, of which each loads and computes 4 x 4 elements.
constexpr int64_t kTile = 64;
constexpr int64_t kStep = 32;

void add_operand(Hooks& hooks, int side, ir::Expr operand, int64_t batch, int64_t lines, int64_t depth) {
  const bool indexed = side == 1 && is_indexed(operand);
  const bool along_depth = indexed || runs_along_inner(operand, depth);
  if (!along_depth) operand = reindex(operand, {ir::Layout({{batch, lines * depth}, {depth, 1}, {lines, depth}})});
  const bool aligned = (along_depth ? depth : lines) % 4 == 0 && (!indexed || is_packed(*operand, 4));
  if (indexed) {
    const IndexedOperand parts(operand, batch, depth);
    hooks.add_value("place", parts.place);
    hooks.add_parameter("stride", parts.column_stride);
    operand = parts.table;
  }
  hooks.define(fmt::format("INDEXED_{}", side), indexed);
  hooks.define(fmt::format("ALONG_DEPTH_{}", side), along_depth);
  hooks.define(fmt::format("ALIGNED_{}", side), aligned);
  hooks.add_packet(fmt::format("operand_{}", side), operand, aligned ? 4 : 1);
}

}  // namespace

void lower_matmul(const ir::Node& node, Lowering& lowering) {
  const int64_t batch = node.dims[kBatch];
  const int64_t rows = node.dims[kRows];
  const int64_t columns = node.dims[kColumns];
  const int64_t depth = node.dims[kDepth];
  Hooks hooks(lowering.graph, lowering.target, {"matmul"}, 256);
  hooks.define("SIDES", 2);
  hooks.define("TILE", kTile);
  hooks.define("STEP", kStep);
  hooks.define("UNROLL", lowering.target.capabilities.software ? 1 : 4);
  hooks.add_store("store", node.stores[0], {ir::result(kRight, ir::DType::F32)});
  hooks.write_stores();
  add_operand(hooks, 0, node.inputs[kLeft], batch, rows, depth);
  add_operand(hooks, 1, node.inputs[kRight], batch, columns, depth);

  hooks.add_parameter("rows", rows);
  hooks.add_parameter("columns", columns);
  hooks.add_parameter("depth", depth);
  hooks.add_parameter("row_tiles", ceil_div(rows, kTile));
  hooks.add_parameter("column_tiles", ceil_div(columns, kTile));
  lowering.dispatches.push_back(
      hooks.finish(fmt::format("matmul_{}", kTile), batch * ceil_div(rows, kTile) * ceil_div(columns, kTile)));
}

}  // namespace torchwick::kernels
