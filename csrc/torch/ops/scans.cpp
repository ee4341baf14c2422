#include <ATen/ops/cumprod_meta.h>
#include <ATen/ops/cumsum_meta.h>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::Expr;
using ir::Op;

template <class Meta>
void define_scan(Registry& ops, const std::string& name, Op combine) {
  ops.define(name, [combine](Call& call, const Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype) {
    check<Meta>(call, self, dim, dtype);
    const Rows rows(call, self.sizes(), dim);
    call.store(rows.read(call.output()), rows.scan(combine, cast(rows.read(self), dtype_of(call.output()))));
  });
}

// As on the CPU, the last of equal values or of NaNs is the one that counts.
void define_running_extreme(Registry& ops, const std::string& name, Op combine) {
  ops.define(name, [combine](Call& call, const Tensor& self, const Tensor& values, const Tensor& indices, int64_t dim) {
    const Rows rows(call, self.sizes(), dim);
    const Expr value = widened(rows.read(self));
    const Expr running = rows.scan(combine, value);
    const Expr leads = equal(value, running) | unary(Op::IsNan, value);
    call.store(rows.read(indices), rows.scan(Op::Maximum, where(leads, rows.column(), ir::int32(0))));
    call.store(rows.read(values), running);
  });
}

void running_log_sum_exp(Call& call, const Tensor& self, int64_t dim) {
  require_float(self, "logcumsumexp");
  const Rows rows(call, self.sizes(), dim);
  Expr running = call.stored(widened(rows.read(self)), self.numel());
  for (int64_t distance = 1; self.numel() > 0 && distance < rows.length(); distance *= 2) {
    const Expr before = rows.column() - ir::int32(distance);
    const Expr earlier = at_places(running, rows.count(), maximum(before, ir::int32(0)), rows.length());
    running = call.stored(where(less(before, ir::int32(0)), running, log_add_exp(earlier, running)), self.numel());
  }
  call.store(rows.read(call.set_output(self.sizes(), self.options())), running);
}

}  // namespace

void define_scan_ops(Registry& ops) {
  define_scan<structured_cumsum>(ops, "cumsum", Op::Add);
  define_scan<structured_cumprod>(ops, "cumprod", Op::Mul);
  define_running_extreme(ops, "_cummax_helper", Op::Maximum);
  define_running_extreme(ops, "_cummin_helper", Op::Minimum);
  ops.define("_logcumsumexp", &running_log_sum_exp);
}

}  // namespace torchwick::backend
