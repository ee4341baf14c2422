#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

// Adds a node that copies what `load` can reach, and returns the load that reads the copy.
ir::Expr copy_aside(const ir::Expr& load, ir::Graph& graph, std::vector<ir::Node>& nodes) {
  if (load->is_direct_load()) {
    ir::Expr copy = graph.add_temporary(load->dtype, load->count());
    nodes.push_back(ir::map({copy, load}));
    return copy;
  }
  const ir::Layout& last = load->index.back();
  const int64_t count = last.last_position() + load->reach + 1 - last.offset();
  const ir::Expr copy = graph.add_temporary(load->dtype, count);
  nodes.push_back(ir::map({copy, ir::load(load->buffer, load->dtype, ir::Layout::contiguous(count, last.offset()))}));
  ir::Term moved = *load;
  moved.buffer = copy->buffer;
  moved.index.back() = ir::Layout(last.axes());
  return ir::Expr(std::move(moved));
}

}  // namespace

void separate_aliases(ir::Graph& graph, const Target& target) {
  std::vector<ir::Node> nodes;
  nodes.reserve(graph.nodes.size());
  for (ir::Node& node : graph.nodes) {
    // One at a time: replacing a load rebuilds the loads whose offsets hold it.
    for (auto racing = racing_loads(node, graph, target.capabilities); !racing.empty();
         racing = racing_loads(node, graph, target.capabilities)) {
      node.rewrite(
          [&](const ir::Expr& expr) { return expr.get() == racing[0] ? copy_aside(expr, graph, nodes) : expr; });
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace torchwick::compiler
