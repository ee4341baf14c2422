#pragma once

#include "base/capabilities.h"
#include "ir/graph.h"

namespace torchwick::compiler {

// The loads that could see the node's own writes, depending on the order in which threads run.
std::vector<const ir::Term*> racing_loads(const ir::Node& node, const ir::Graph& graph,
                                          const Capabilities& capabilities);

// Whether a fused node is still one valid dispatch, of a size that compiles quickly.
bool fits_one_dispatch(const ir::Node& node, const ir::Graph& graph, const Capabilities& capabilities);

}  // namespace torchwick::compiler
