#include <ATen/ops/_log_softmax_backward_data_meta.h>
#include <ATen/ops/_log_softmax_meta.h>
#include <ATen/ops/_softmax_backward_data_meta.h>
#include <ATen/ops/_softmax_meta.h>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::Expr;
using ir::Op;

template <class Meta, bool kLog>
void softmax(Call& call, const Tensor& self, int64_t dim, bool half_to_float) {
  check<Meta>(call, self, dim, half_to_float);
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_floating_point(), "softmax is not implemented for ", self.scalar_type());
  const Rows rows(call, self.sizes(), dim);
  const Expr value = widened(rows.read(self));
  const Expr shifted = value - rows.spread(rows.reduce(Op::Maximum, value));
  const Expr total = rows.spread(rows.reduce(Op::Add, unary(Op::Exp, shifted)));
  call.store(rows.read(call.output()), kLog ? shifted - unary(Op::Log, total) : unary(Op::Exp, shifted) / total);
}

template <class Meta, bool kLog>
void softmax_backward(Call& call, const Tensor& gradient, const Tensor& output, int64_t dim,
                      at::ScalarType input_dtype) {
  TORCH_CHECK(gradient.sizes() == output.sizes(), "softmax's gradient has shape ", gradient.sizes(), ", not ",
              output.sizes());
  check<Meta>(call, gradient, output, dim, input_dtype);
  const Rows rows(call, output.sizes(), dim);
  const Expr g = widened(rows.read(gradient));
  const Expr y = widened(rows.read(output));
  const Expr total = rows.spread(rows.reduce(Op::Add, kLog ? g : g * y));
  call.store(rows.read(call.output()), kLog ? g - unary(Op::Exp, y) * total : y * (g - total));
}

}  // namespace

void define_softmax_ops(Registry& ops) {
  ops.define("_softmax", &softmax<structured__softmax, false>);
  ops.define("_log_softmax", &softmax<structured__log_softmax, true>);
  ops.define("_softmax_backward_data", &softmax_backward<structured__softmax_backward_data, false>);
  ops.define("_log_softmax_backward_data", &softmax_backward<structured__log_softmax_backward_data, true>);
}

}  // namespace torchwick::backend
