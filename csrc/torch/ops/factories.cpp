#include <ATen/native/Resize.h>

#include <cmath>

#include "torch/dispatch/registry.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

using at::Scalar;
using at::Tensor;
using ir::DType;

int64_t range_length(const Scalar& start, const Scalar& end, const Scalar& step) {
  const double span = end.toDouble() - start.toDouble();
  TORCH_CHECK(step.toDouble() != 0, "step must be nonzero");
  TORCH_CHECK(std::isfinite(span), "unsupported range: ", start, " -> ", end);
  TORCH_CHECK(span == 0 || (span > 0) == (step.toDouble() > 0),
              "upper bound and lower bound inconsistent with step sign");
  if (start.isIntegral(false) && end.isIntegral(false) && step.isIntegral(false)) {
    return ceil_div(std::abs(end.toLong() - start.toLong()), std::abs(step.toLong()));
  }
  const double length = std::ceil(span / step.toDouble());
  TORCH_CHECK(length < 0x1p62, "invalid size, possible overflow?");
  return static_cast<int64_t>(length);
}

void arange(Call& call, const Scalar& start, const Scalar& end, const Scalar& step) {
  const Tensor& out = call.output();
  const DType dtype = compute_type(dtype_of(out));
  const int64_t length = range_length(start, end, step);
  if (out.numel() != length || out.dim() == 0) at::native::resize_output(out, {length});
  call.write(out, scalar(start, dtype) + cast(coordinate({length}, 0), dtype) * scalar(step, dtype));
}

// From both ends, so that both are exact.
ir::Expr evenly_spaced(Call& call, const Scalar& start, const Scalar& end, int64_t steps) {
  TORCH_CHECK(steps >= 0, "number of steps must be non-negative");
  if (!is_float(dtype_of(call.output()))) fail<Unsupported>("for integer tensors");
  call.set_output({steps}, call.output().options());
  const ir::Expr step = real(steps > 1 ? (end.toDouble() - start.toDouble()) / static_cast<double>(steps - 1) : 0);
  const ir::Expr at = coordinate({steps}, 0);
  return where(less(at, ir::int32((steps + 1) / 2)), scalar(start, DType::F32) + cast(at, DType::F32) * step,
               scalar(end, DType::F32) - cast(ir::int32(steps - 1) - at, DType::F32) * step);
}

void eye(Call& call, int64_t rows, int64_t columns) {
  TORCH_CHECK(rows >= 0 && columns >= 0, "eye: the sizes must be 0 or more, got ", rows, " and ", columns);
  const Tensor& out = call.set_output({rows, columns}, call.output().options());
  call.write(out, equal(coordinate(out.sizes(), 0), coordinate(out.sizes(), 1)));
}

}  // namespace

void define_factory_ops(Registry& ops) {
  ops.define("arange.start_out", &arange);
  ops.define("linspace.out", [](Call& call, const Scalar& start, const Scalar& end, int64_t steps) {
    call.write(call.output(), evenly_spaced(call, start, end, steps));
  });
  ops.define("logspace.out", [](Call& call, const Scalar& start, const Scalar& end, int64_t steps, double base) {
    call.write(call.output(), ir::apply(ir::Op::Pow, {real(base), evenly_spaced(call, start, end, steps)}));
  });
  ops.define("eye.m_out", &eye);
  ops.define("eye.out", [](Call& call, int64_t size) { eye(call, size, size); });
}

}  // namespace torchwick::backend
