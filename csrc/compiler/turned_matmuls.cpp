#include <utility>

#include "compiler/passes.h"

namespace torchwick::compiler {

void turn_matmuls(ir::Graph& graph, const Target& target) {
  using namespace ir::matmul;
  const auto is_floats = [&](const ir::Term& term) { return graph.buffers[term.buffer].format == nullptr; };
  for (ir::Node& node : graph.nodes) {
    if (node.family != ir::Family::Matmul || node.inputs[kRowSum] || node.inputs[kRowIsUsed]) continue;
    if (!node.inputs[kRight]->is_direct_load() || !is_floats(*node.inputs[kRight])) continue;
    if (kernels::runs_as_matvec(node, graph, target) || kernels::stores_quads(node)) continue;
    if (size_of(node.inputs[kLeft]->dtype) != size_of(node.inputs[kRight]->dtype)) continue;

    const int64_t rows = node.dims[kRows];
    const int64_t columns = node.dims[kColumns];
    if (kernels::runs_along_inner(node.stores[0].place, columns)) continue;
    ir::Node turned = node;
    std::swap(turned.dims[kRows], turned.dims[kColumns]);
    std::swap(turned.inputs[kLeft], turned.inputs[kRight]);
    turned.stores[0] =
        reindex(node.stores[0], {ir::Layout({{node.dims[kBatch], rows * columns}, {columns, 1}, {rows, columns}})});
    if (kernels::stores_quads(turned) && !kernels::runs_as_matvec(turned, graph, target)) node = std::move(turned);
  }
}

}  // namespace torchwick::compiler
