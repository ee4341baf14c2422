#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

using namespace ir::attention;
using ir::Expr;

ir::IndexMap columns(int64_t rows, int64_t width, int64_t start, int64_t length) {
  return {ir::narrowing(rows, width, 1, start, length)};
}

// Zeros add nothing to a score, and make columns of the output that are dropped.
void pad_input(Expr& input, int64_t depth, int64_t padded, ir::Graph& graph, std::vector<ir::Node>& nodes) {
  if (depth == padded) return;
  const int64_t rows = input->count() / depth;
  const Expr wide = graph.add_temporary(input->dtype, rows * padded);
  nodes.push_back(ir::map({wide, ir::constant(0, input->dtype)}));
  nodes.push_back(ir::map({reindex(wide, columns(rows, padded, 0, depth)), input}));
  input = wide;
}

// Each part computes the scores again.
void add_in_parts(const ir::Node& node, int64_t part_depth, std::vector<ir::Node>& nodes) {
  const int64_t depth = node.dims[kValueDepth];
  for (int64_t start = 0; start < depth; start += part_depth) {
    ir::Node& part = nodes.emplace_back(node);
    const int64_t length = part.dims[kValueDepth] = std::min(part_depth, depth - start);
    part.inputs[kValue] =
        reindex(node.inputs[kValue], columns(node.inputs[kValue]->count() / depth, depth, start, length));
    part.stores[kOutput] =
        reindex(node.stores[kOutput], columns(node.stores[kOutput].place->count() / depth, depth, start, length));
    if (start > 0) part.stores[kLogSumExp] = {};
  }
}

}  // namespace

void fit_heads_to_tiles(ir::Graph& graph, const Target& target) {
  std::vector<ir::Node> nodes;
  for (ir::Node& node : graph.nodes) {
    if (node.family != ir::Family::Attention || kernels::runs_as_tiles(node, target) || is_paged(node.inputs[kKey])) {
      nodes.push_back(std::move(node));
      continue;
    }
    const int64_t depth = node.dims[kDepth];
    const int64_t value_depth = node.dims[kValueDepth];
    const int64_t padded_values = round_up(value_depth, kernels::kTiledDepthUnit);
    ir::Node fitted = node;
    fitted.dims[kDepth] = round_up(depth, kernels::kTiledDepthUnit);
    fitted.dims[kValueDepth] = std::min(padded_values, kernels::kMostTiledValueDepth);
    if (!kernels::runs_as_tiles(fitted, target)) {
      nodes.push_back(std::move(node));
      continue;
    }
    for (const Input input : {kQuery, kKey}) pad_input(fitted.inputs[input], depth, fitted.dims[kDepth], graph, nodes);
    pad_input(fitted.inputs[kValue], value_depth, padded_values, graph, nodes);
    const Expr& output = node.stores[kOutput].place;
    const int64_t rows = output->count() / value_depth;
    if (padded_values > value_depth)
      fitted.stores[kOutput].place = graph.add_temporary(output->dtype, rows * padded_values);
    fitted.dims[kValueDepth] = padded_values;
    add_in_parts(fitted, kernels::kMostTiledValueDepth, nodes);
    if (padded_values > value_depth)
      nodes.push_back(
          ir::map({output, reindex(fitted.stores[kOutput].place, columns(rows, padded_values, 0, value_depth))}));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace torchwick::compiler
