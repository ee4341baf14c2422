#pragma once

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

// Left operands that a small dispatch rounds ahead of their matmuls: to f16 for tensor cores, or to bytes.
// A GPU multiplies four bytes with four others in one instruction. Quantised weights decode to bytes, so rows that are
// rounded to bytes too meet them at a fraction of the cost of floats.
namespace torchwick::kernels {

// The elements that share their loads: two strips.
constexpr int kRoundedPacket = 2 * ir::BlockFormat::kStrip;

// Whether what meets this quantised operand may be rounded to bytes.
bool rounds_to_bytes(const ir::Expr& quantized, const Target& target);
// Whether the matmul's operands and the target allow it. Models in f32 are never rounded.
bool can_round_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target);

// Adds the dispatch that rounds the left operand and takes its row sums, unless an earlier matmul's has.
PreparedRows prepare_rows(const ir::Node& matmul, PreparedRows::Form form, Lowering& lowering);

// Adds the hook `rounded`, which reads rows of bytes, and the parameter `packets`.
void add_rounded_left(Hooks& hooks, const ir::Node& matmul, const ir::Expr& rounded);

}  // namespace torchwick::kernels
