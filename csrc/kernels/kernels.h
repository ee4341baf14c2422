#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "kernels/target.h"
#include "plan/plan.h"

namespace torchwick::kernels {

// A matmul's left operand in the form that its kernel takes. Other matmuls of that operand share it.
struct PreparedRows {
  // With a scale for each row, for each strip, or for each two strips.
  enum class Form : uint8_t { Halves, StripsOfBytes, PacketsOfBytes };

  Form form;
  // The matmul's inputs before its right operand.
  std::vector<ir::Expr> inputs;
  int64_t depth;
  // The one that makes them.
  size_t dispatch;
  ir::Expr values = {};
  // For each row: what its halves count in, and the sum of its kRowSum.
  ir::Expr units = {};
  ir::Expr sums = {};
};

// Picks and specialises the kernels for nodes. One that needs two dispatches adds a temporary to the graph.
struct Lowering {
  ir::Graph& graph;
  const Target& target;
  std::vector<plan::Dispatch> dispatches = {};
  // The latest few.
  std::vector<PreparedRows> prepared = {};
};

// Small nodes that a workgroup runs in turn, with the temporaries that only they use. Their sizes select the shader.
struct Chain {
  std::span<const ir::Node> nodes;
  std::vector<ir::BufferId> locals;
  // Each token has a workgroup, and an equal part of every node and of every buffer that the chain writes.
  int64_t tokens;
};

void lower(const ir::Node& node, Lowering& lowering);
void lower_chain(const Chain& chain, Lowering& lowering);

// With `in_quads`, a thread takes four elements where it can.
void lower_map(const ir::Node& node, Lowering& lowering, bool in_quads);
// Whether pointwise work on so many elements keeps the GPU busy when a thread takes several.
bool fills_gpu(int64_t elements, const Target& target);
// Ends a kernel whose splits have left their sums in `partial`, one after another.
void lower_sum_of_splits(ir::Store store, const ir::Expr& partial, Lowering& lowering, bool in_quads);
bool is_large_map(const ir::Node& node, const Target& target);
void lower_reduce(const ir::Node& node, Lowering& lowering);
void lower_scan(const ir::Node& node, Lowering& lowering);
void lower_select(const ir::Node& node, Lowering& lowering);
void lower_merge(const ir::Node& node, Lowering& lowering);
void lower_matvec(const ir::Node& node, Lowering& lowering);
void lower_matmul(const ir::Node& node, Lowering& lowering);
void lower_attention(const ir::Node& node, Lowering& lowering);
void lower_attention_tiled(const ir::Node& node, Lowering& lowering);
void lower_attention_decode(const ir::Node& node, Lowering& lowering);
void lower_attention_gradient(const ir::Node& node, Lowering& lowering);
void lower_recurrence(const ir::Node& node, Lowering& lowering);
void lower_causal_conv(const ir::Node& node, Lowering& lowering);
void lower_convolution(const ir::Node& node, Lowering& lowering);

// What the compiler must know of those choices, since it may only fuse what the chosen kernel can run.

// A round of drafts with up to this many tokens keeps the kernels of a single one.
constexpr int64_t kFewTokens = 8;

// Only the mat-vec kernel takes several stores or several right operands.
bool runs_as_matvec(const ir::Node& matmul, const ir::Graph& graph, const Target& target);
// How a tiled matmul's rows are prepared, if they are.
std::optional<PreparedRows::Form> form_of_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target);
// Whether a row sum costs the kernel less than a norm's own dispatches would.
bool can_sum_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target);
// Whether one mat-vec can take the right operands of both.
bool can_share_kernel(const ir::Node& one, const ir::Node& other, const ir::Graph& graph);
// The right operands whose products `store` uses.
std::vector<int> weights_of(const ir::Store& store);
// Deeper matmuls would pass the 65,535 loop iterations that lavapipe allows a thread.
constexpr int64_t kMaxMatmulDepth = 32768;

// Whether the node has an equal part for each token, and none that is longer than `longest_row` or a few short rows.
bool fits_chain(const ir::Node& node, int64_t tokens, int64_t longest_row);
// Whether the node folds a long row for each of a few tokens, as a norm does.
bool leads_chain(const ir::Node& node);
// The workgroup memory that the node needs in a chain, beside the chain's locals.
int64_t chain_workgroup_bytes(const ir::Node& node, int64_t tokens, const Capabilities& capabilities);

// Only the decode kernel takes head sums or appends.
bool runs_as_decode(const ir::Node& attention, const Target& target);
bool runs_as_tiles(const ir::Node& attention, const Target& target);
bool can_append(const ir::Node& attention, const Target& target);
bool benefits_from_key_bounds(const ir::Node& attention, const Target& target);

// Whether one workgroup can take a whole head, as a sum over its outputs needs.
bool can_sum_outputs(const ir::Node& recurrence, const Target& target);

// Whether the channels come in whole packets, as the tiled kernels need.
bool convolves_in_tiles(const ir::Node& convolution);
// Whether those kernels would store four outputs at once.
bool convolves_into_quads(const ir::Node& convolution);

// Whether the store can take four elements at once.
bool holds_quads(const ir::Store& store);
bool stores_quads(const ir::Node& matmul);
bool maps_into_quads(const ir::Node& node);
// Whether the node's kernel needs no atomics for 16-bit floats.
bool writes_whole_words(const ir::Node& node, const ir::Graph& graph, const Target& target);
// A map that reads and writes along different dimensions has a kernel of its own, which takes one store.
bool runs_as_transpose(const ir::Node& node, const Target& target);

// Null unless `operand` is a load of quantised weights.
const ir::BlockFormat* block_format_of(const ir::Expr& operand, const ir::Graph& graph);
// Most subgroup matrices round their operands to f16, which a matmul allows if `operand` is as narrow.
bool may_use_matrices(const ir::Node& node, const ir::Expr& operand, const Target& target);
bool fits_f16(const ir::Expr& operand, const ir::Graph& graph);

// The load of `expr` that spans the most memory, or null. Its layout decides how to walk the domain.
const ir::Term* main_load(const ir::Expr& expr);
// Whether, in a domain seen as (..., outer, inner), memory is closer along `inner` than along `outer`.
bool runs_along_inner(const ir::Expr& expr, int64_t inner);
// Whether `operand` is a load of quantised weights that lie together in runs of `length`.
bool is_quantized_in_runs(const ir::Expr& operand, int64_t length, const ir::Graph& graph);
// The elements that fill a 16-byte load of `operand`, fewer if rows of `length` do not hold whole packets.
int packet_length(const ir::Expr& operand, int64_t length, const ir::Graph& graph);

}  // namespace torchwick::kernels
