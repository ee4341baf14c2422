#include <fmt/format.h>

#include "kernels/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

void add_operand(Hooks& hooks, int side, ir::Expr operand, int64_t batch, int64_t lines, int64_t depth) {
  const bool along_depth = runs_along_inner(operand, depth);
  if (!along_depth) operand = reindex(operand, {ir::Layout({{batch, lines * depth}, {depth, 1}, {lines, depth}})});
  const bool aligned = (along_depth ? depth : lines) % 4 == 0;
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
  const int64_t blocks = knob("TW_B", 1);
  const int64_t tile = 64 * blocks;
  const int64_t step = 32 / blocks;

  Hooks hooks(lowering.graph, lowering.target, {"matmul"}, 256);
  hooks.define("SIDES", 2);
  hooks.define("BLOCKS", blocks);
  hooks.define("STEP", step);
  hooks.define("UNROLL", lowering.target.capabilities.software ? 1 : std::min<int64_t>(step, knob("TW_MU", 32)));
  hooks.add_store("store", node.stores[0], {ir::result(kRight, ir::DType::F32)});
  hooks.write_stores();
  add_operand(hooks, 0, node.inputs[kLeft], batch, rows, depth);
  add_operand(hooks, 1, node.inputs[kRight], batch, columns, depth);

  hooks.add_parameter("rows", rows);
  hooks.add_parameter("columns", columns);
  hooks.add_parameter("depth", depth);
  hooks.add_parameter("row_tiles", ceil_div(rows, tile));
  hooks.add_parameter("column_tiles", ceil_div(columns, tile));
  lowering.dispatches.push_back(
      hooks.finish(fmt::format("matmul_{}", tile), batch * ceil_div(rows, tile) * ceil_div(columns, tile)));
}

}  // namespace torchwick::kernels
