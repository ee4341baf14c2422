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
  ir::Expr table;
};

}  // namespace torchwick::kernels
