#pragma once

#include "torch/dispatch/recorder.h"

namespace torchwick::backend {

struct MatmulShape {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// What the store of a matmul has to work with.
inline ir::Expr matmul_product() { return ir::result(ir::matmul::kRight, ir::DType::F32); }

// `left` is over (batch, rows, depth), and `right` over (batch, columns, depth). `value` is cast to the dtype of
// `place`.
inline void add_matmul(Recorder& recorder, const ir::Expr& left, const ir::Expr& right, const MatmulShape& shape,
                       const ir::Expr& place, const ir::Expr& value = matmul_product(),
                       const ir::Expr& row_is_used = {}) {
  recorder.add({.family = ir::Family::Matmul,
                .dims = {shape.batch, shape.rows, shape.columns, shape.depth},
                .inputs = {left, {}, row_is_used, right},
                .stores = {{place, cast(value, place->dtype)}}});
}

// The same as a plain reduction, for the dtypes and shapes that a matmul's kernels do not suit.
ir::Expr sum_products(Recorder& recorder, const ir::Expr& left, const ir::Expr& right, const MatmulShape& shape);

ir::Expr transposed(const ir::Expr& matrices, int64_t batch, int64_t height, int64_t width);

}  // namespace torchwick::backend
