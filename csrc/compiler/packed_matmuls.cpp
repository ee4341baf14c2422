#include <algorithm>
#include <utility>

#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

using namespace ir::matmul;
using ir::Expr;
using ir::Layout;
using ir::Node;

Layout half_of(const Node& matmul, int64_t half) {
  const int64_t columns = matmul.dims[kColumns];
  return ir::narrowing(matmul.dims[kRows], columns, 1, half * columns / 2, columns / 2);
}

bool is_read_in_halves(const Dataflow& flow, const Node& node) {
  if (node.family != ir::Family::Matmul || node.dims[kBatch] != 1 || node.dims[kColumns] % 2 != 0) return false;
  const ir::Term& place = *node.stores[0].place;
  if (flow.graph().buffers[place.buffer].external || flow.writers(place.buffer).size() != 1) return false;
  if (!place.is_direct_load() || place.index != ir::IndexMap{Layout::contiguous(place.count())}) return false;

  const auto is_other_or_half = [&](const ir::Term* load) {
    return load->buffer != place.buffer ||
           (load->is_direct_load() && load->dtype == place.dtype &&
            (load->index == ir::IndexMap{half_of(node, 0)} || load->index == ir::IndexMap{half_of(node, 1)}));
  };
  return std::ranges::all_of(flow.readers(place.buffer), [&](size_t reader) {
    return std::ranges::all_of(loads_of(flow.node(reader)), is_other_or_half);
  });
}

Node half_matmul(const Node& whole, int64_t half, const Expr& place) {
  const int64_t columns = whole.dims[kColumns];
  Node node = whole;
  node.dims[kColumns] /= 2;
  node.inputs[kRight] =
      reindex(whole.inputs[kRight], {ir::narrowing(1, columns, whole.dims[kDepth], half * columns / 2, columns / 2)});
  node.stores[0] = {place, reindex(whole.stores[0].value, {half_of(whole, half)})};
  return node;
}

}  // namespace

void unpack_paired_matmuls(ir::Graph& graph) {
  const Dataflow flow(graph);
  std::vector<Node> nodes;
  for (size_t number = 0; number < flow.size(); ++number) {
    const Node& node = flow.node(number);
    if (!is_read_in_halves(flow, node)) {
      nodes.push_back(node);
      continue;
    }
    const ir::Term& whole = *node.stores[0].place;
    for (const int64_t half : {0, 1}) {
      const Expr place = graph.add_temporary(whole.dtype, whole.count() / 2);
      const ir::IndexMap index = {half_of(node, half)};
      nodes.push_back(half_matmul(node, half, place));
      for (const size_t reader : flow.readers(whole.buffer)) {
        graph.nodes[reader].rewrite([&](const Expr& term) {
          return term->is_load() && term->buffer == whole.buffer && term->index == index ? place : term;
        });
      }
    }
  }
  graph.nodes = std::move(nodes);
}

}  // namespace torchwick::compiler
