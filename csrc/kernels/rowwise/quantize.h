#pragma once

#include "kernels/kernels.h"

// A store into quantised memory rounds its values to blocks, as a load from there decodes them.
namespace torchwick::kernels {

bool writes_blocks(const ir::Node& node, const ir::Graph& graph);
// The kernel takes a map whose stores all write whole blocks of Q8_0.
bool can_quantize(const ir::Node& node, const ir::Graph& graph);
void lower_quantize(const ir::Node& node, Lowering& lowering);

}  // namespace torchwick::kernels
