#pragma once

#include "ir/graph.h"

namespace torchwick::kernels {

// An indexed right operand, taken apart so that a kernel finds the matrix once for all the columns that it reads.
// Element (batch, column, k) is element `place(batch, k) + column * column_stride` of `table`, or zero if the place is
// negative.
struct IndexedOperand {
  IndexedOperand(const ir::Expr& operand, int64_t batch, int64_t depth);

  ir::Expr place;
  int64_t column_stride;
  int64_t depth_stride;
  ir::Expr table;
};

// Whether its columns lie side by side in memory, as in a backward pass. Only the tiled kernels take that.
bool is_transposed(const ir::Expr& indexed, int64_t depth);

}  // namespace torchwick::kernels
