#pragma once

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"
#include "kernels/matmul/tiles.h"

namespace torchwick::kernels {

// The depth that each split takes, in whole steps. It is the same for all plain tiles, so that they add in one order.
int64_t split_span(int64_t depth, int64_t splits, int64_t step = 1);
int64_t plain_workgroup_bytes(const Tile& tile);
int64_t matrix_workgroup_bytes(const Tile& tile, const MatrixShape& shape, bool along_depth);
int64_t subgroups_in(const Tile& tile, const MatrixShape& shape);
// Whether halved rows may meet these weights without a test of f16's range. They then lose less than rounding to bytes
// would, unless a weight overflows, which leaves no result finite.
bool may_trust_range(const ir::Expr& weights, const ir::Graph& graph, const Target& target);
// A flag for each workgroup of a matrix kernel, which `store_skipped` sets if it leaves its work to a plain kernel.
ir::Expr add_skipped_flags(Hooks& hooks, ir::Graph& graph, int64_t workgroups);

// An operand whose matrix does not lie in memory, such as a convolution's windows. The node's input is then what
// `raw` reads, over a domain of its own.
struct Gathered {
  int side;
  bool along_depth;
  // So many elements lie together.
  int64_t run;
  // Adds fn gathered(batch, outer, inner) -> Raw, once the side's `raw` is there.
  std::function<void(Hooks&)> add_hook;
};

// Builds the dispatches of a matmul that is cut into tiles, and into `splits` of its depth. With several, the node's
// store takes each split's sums in turn.
class TiledMatmul {
 public:
  TiledMatmul(const ir::Node& node, int64_t splits, Lowering& lowering, const Gathered* gathered = nullptr);

  // Picks the kernel, for a matmul of about `batch` times `rows`. `on_matrices` is its tile on those, if it has one.
  void add(int64_t batch, int64_t rows, const std::optional<Tile>& on_matrices, const PreparedRows* prepared = nullptr);
  void add_plain(const Tile& tile);
  // Whether the operands can be staged in pieces of 16 bytes.
  bool suits_matrices() const;
  // Whether both operands run along the depth, as those of a linear layer do.
  bool runs_along_depth() const;

 private:
  struct Operand {
    ir::Expr expr;
    bool along_depth;
    // The size of the dimension that runs along memory.
    int64_t inner;
  };

  bool is_gathered(int side) const { return gathered_ != nullptr && gathered_->side == side; }
  Operand operand(int side) const;
  int widest_packet(const Operand& operand) const;
  void add_store(Hooks& hooks) const;
  // Adds all but the hook that reads it, and returns what that is to read.
  ir::Expr place_operand(Hooks& hooks, int side, int packet, int height) const;
  void add_operand(Hooks& hooks, int side, int packet, int height) const;
  void add_strips(Hooks& hooks) const;
  // Where the operands may not fit f16, a plain dispatch follows that does the tiles which held such values.
  void add_matrices(const Tile& tile, const MatrixShape& shape, const PreparedRows* halves);
  void add_bytes(const Tile& tile, const PreparedRows& rows);
  void finish(Hooks& hooks, const Tile& tile, std::string_view name);
  int64_t workgroups(const Tile& tile) const;

  const ir::Node& node_;
  int64_t splits_;
  Lowering& lowering_;
  const Gathered* gathered_;
  ir::Expr skipped_;
  Tile skipped_tile_{};
};

}  // namespace torchwick::kernels
