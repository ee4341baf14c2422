#pragma once

#include "torch/dispatch/recorder.h"

namespace torchwick::backend {

struct MatmulShape {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// A matmul as a plain reduction, for the dtypes and shapes that its own kernels do not suit. `left` is over
// (batch, rows, depth), and `right` over (batch, columns, depth).
ir::Expr sum_products(Recorder& recorder, const ir::Expr& left, const ir::Expr& right, const MatmulShape& shape);

ir::Expr transposed(const ir::Expr& matrices, int64_t batch, int64_t height, int64_t width);

}  // namespace torchwick::backend
