#pragma once

#include "torch/ops/matmul.h"

namespace torchwick::backend {

// The work of a mixture of experts, as indexed matmuls. A "pair" is a token with one of its chosen experts.
//
// Matmuls take their rows *laid out*. For a few tokens, that is a row for each pair, in order. For more, the pairs of
// one expert lie together, and each expert starts a new tile of rows.
class Pairs {
 public:
  // `chosen` has each pair's expert, among `total`. Only the `held` experts from number `first` on add anything.
  struct Choices {
    ir::Expr chosen;
    int64_t tokens;
    int64_t first;
    int64_t held;
    int64_t total;
    bool are_quantized;
    // For transposed matrices, which only the tiled kernels take.
    bool needs_tiles = false;
  };

  Pairs(Recorder& recorder, const Choices& choices);

  // These lay out rows of `width`: one for each token, or one for each pair.
  ir::Expr lay_out_tokens(const ir::Expr& hidden, int64_t width);
  ir::Expr lay_out_pairs(const ir::Expr& rows, int64_t width);
  // Multiplies each row that is laid out with the matrix of its expert, into f32.
  ir::Expr project(const ir::Expr& laid_out, const at::Tensor& stack);
  // A row for each pair again, which is zeros if its expert is not held.
  ir::Expr in_order(const ir::Expr& laid_out, int64_t width) const;
  // Projects, and stores each token's sum of its pairs, weighed by their shares.
  void project_and_sum(const ir::Expr& laid_out, const at::Tensor& stack, const ir::Expr& shares, const ir::Expr& out);
  // The gradient of a stack: for each expert, the sum of the outer products of its pairs' rows. It needs tiles.
  void add_outer_products(const ir::Expr& left, const ir::Expr& right, const at::Tensor& sums);

 private:
  bool is_grouped() const { return static_cast<bool>(slots_); }
  void assign_slots(int64_t least_tile_rows);
  ir::Expr running_sums(const ir::Expr& values, int64_t rows, int64_t length);
  // `source` has, for each pair, the number of its row in `table`.
  ir::Expr gather(const ir::Expr& table, const ir::Expr& source, int64_t width);
  // Takes a row for each pair, and gives zeros for those whose expert is not held.
  ir::Expr only_held(const ir::Expr& rows, int64_t width) const;
  ir::Expr matrices(const at::Tensor& stack, const ir::Expr& first, const ir::Expr& which) const;
  ir::Expr multiply(const ir::Expr& left, const ir::Expr& right, const MatmulShape& shape, const ir::Expr& out);

  Recorder& recorder_;
  int64_t tokens_;
  int64_t count_;
  int64_t held_;
  bool are_quantized_;
  // Each pair's expert among those held, or -1.
  ir::Expr experts_;
  int64_t tile_rows_ = 1;
  // Each tile's expert, which is -1 for a tile that stays empty.
  ir::Expr tile_experts_;
  // Where pairs are grouped: each pair's row among all the tiles' rows, and whether each of those has a pair.
  ir::Expr slots_;
  ir::Expr is_used_;
};

}  // namespace torchwick::backend
