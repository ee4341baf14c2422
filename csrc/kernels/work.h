#pragma once

#include <span>

#include "ir/graph.h"
#include "plan/plan.h"

namespace torchwick::kernels {

// Sets the work of the dispatches that carry out `node`, from its sizes.
void estimate_work(const ir::Node& node, const ir::Graph& graph, std::span<plan::Dispatch> dispatches);

}  // namespace torchwick::kernels
