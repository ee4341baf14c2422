#pragma once

#include "ir/graph.h"
#include "kernels/target.h"
#include "plan/plan.h"

namespace torchwick::compiler {

plan::Plan compile(ir::Graph graph, const kernels::Target& target);

}  // namespace torchwick::compiler
