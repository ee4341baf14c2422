#include <ATen/ExpandUtils.h>
#include <ATen/ops/all_meta.h>
#include <ATen/ops/amax_meta.h>
#include <ATen/ops/amin_meta.h>
#include <ATen/ops/aminmax_meta.h>
#include <ATen/ops/any_meta.h>
#include <ATen/ops/argmax_meta.h>
#include <ATen/ops/argmin_meta.h>
#include <ATen/ops/isin_meta.h>
#include <ATen/ops/linalg_vector_norm_meta.h>
#include <ATen/ops/max_meta.h>
#include <ATen/ops/mean_meta.h>
#include <ATen/ops/min_meta.h>
#include <ATen/ops/prod_meta.h>
#include <ATen/ops/sum_meta.h>

#include <limits>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using OptionalDims = std::optional<Dims>;
using OptionalType = std::optional<at::ScalarType>;

at::OptionalIntArrayRef view_of(const OptionalDims& dims) {
  return dims ? at::OptionalIntArrayRef(*dims) : at::OptionalIntArrayRef();
}

// The input is converted to the output's dtype before it is folded.
void fold(Call& call, Op combine, const Tensor& self, at::OptionalIntArrayRef dims) {
  const Rows rows(call, self.sizes(), dims);
  call.write(call.output(), rows.reduce(combine, cast(rows.read(self), dtype_of(call.output()))));
}

void fold_truth(Call& call, Op combine, const Tensor& self, at::OptionalIntArrayRef dims) {
  const Rows rows(call, self.sizes(), dims);
  call.write(call.output(), rows.reduce(combine, cast(rows.read(self), DType::Bool)));
}

void sum_without_nan(Call& call, const Tensor& self, const OptionalDims& dims, bool keep_dims, OptionalType dtype) {
  const Expr zero = ir::constant(0, dtype_of(self));
  check<structured_sum_dim_IntList>(call, self, view_of(dims), keep_dims, dtype);
  const Rows rows(call, self.sizes(), view_of(dims));
  const Expr value = where(unary(Op::IsNan, rows.read(self)), zero, rows.read(self));
  call.write(call.output(), rows.reduce(Op::Add, cast(value, dtype_of(call.output()))));
}

void mean(Call& call, const Tensor& self, const OptionalDims& dims, bool keep_dims, OptionalType dtype) {
  check<structured_mean_dim>(call, self, view_of(dims), keep_dims, dtype);
  const Rows rows(call, self.sizes(), view_of(dims));
  call.write(call.output(), rows.mean(cast(rows.read(self), compute_type(dtype_of(call.output())))));
}

// Two passes: the mean of squares less the squared mean loses its digits when the mean is large.
void deviation(Call& call, const Tensor& self, const OptionalDims& dims, const std::optional<at::Scalar>& correction,
               bool keep_dims, bool root, bool with_mean) {
  TORCH_CHECK(self.is_floating_point() || self.is_complex(),
              "std and var only support floating point and complex dtypes");
  const Rows rows(call, self.sizes(), view_of(dims));
  const Expr value = widened(rows.read(self));
  const Expr average = rows.mean(value);
  const Expr centred = value - rows.spread(average);
  const double freedom = std::max(static_cast<double>(rows.length()) - correction.value_or(1).toDouble(), 0.0);
  const Expr variance = rows.reduce(Op::Add, centred * centred) / scalar(freedom, DType::F32);
  call.write(call.set_output(rows.reduced_shape(keep_dims), self.options()),
             root ? unary(Op::Sqrt, variance) : variance);
  if (with_mean) call.write(call.set_output(1, call.output().sizes(), {}, self.options()), average);
}

Expr norm_of(const Rows& rows, const Expr& value, double p) {
  const Expr size = unary(Op::Abs, cast(value, DType::F32));
  if (rows.length() == 0 && p > 0) return real(0);
  if (std::isinf(p)) return rows.reduce(p > 0 ? Op::Maximum : Op::Minimum, size);
  if (p == 0 || p == 1) return rows.reduce(Op::Add, p == 1 ? size : cast(cast(size, DType::Bool), DType::F32));
  if (p == 2) return unary(Op::Sqrt, rows.reduce(Op::Add, size * size));
  return ir::apply(Op::Pow, {rows.reduce(Op::Add, ir::apply(Op::Pow, {size, real(p)})), real(1 / p)});
}

void vector_norm(Call& call, const Tensor& self, const at::Scalar& order, const OptionalDims& dims, bool keep_dims,
                 OptionalType dtype) {
  check<structured_linalg_vector_norm>(call, self, order, view_of(dims), keep_dims, dtype);
  const Rows rows(call, self.sizes(), view_of(dims));
  call.write(call.output(), norm_of(rows, rows.read(self), order.toDouble()));
}

void distances(Call& call, const Tensor& first, const Tensor& second, double p) {
  require_float(first, "cdist");
  TORCH_CHECK(p >= 0 && first.dim() >= 2 && second.dim() >= 2 && first.size(-1) == second.size(-1) &&
                  first.dtype() == second.dtype(),
              "cdist takes p >= 0, and matrices of one dtype with as many columns, but got shapes ", first.sizes(),
              " and ", second.sizes());
  const Tensor from = first.unsqueeze(-2);
  const Tensor to = second.unsqueeze(-3);
  const at::DimVector shape = at::infer_size_dimvector(from.sizes(), to.sizes());
  const Rows rows(call, shape, -1);
  const Expr norm = norm_of(rows, widened(call.read(from, shape)) - widened(call.read(to, shape)), p);
  call.write(call.set_output(rows.reduced_shape(false), first.options()), norm);
}

template <class Bound, class WithIndex, class Index>
void define_extremes(Registry& ops, const std::string& name, Op combine) {
  ops.define(name, [combine, name](Call& call, const Tensor& self) {
    TORCH_CHECK(self.numel() > 0, name, "(): Expected reduction dim to be specified for input.numel() == 0.");
    call.set_output({}, self.options());
    fold(call, combine, self, std::nullopt);
  });
  ops.define("a" + name, [combine](Call& call, const Tensor& self, const Dims& dims, bool keep_dims) {
    check<Bound>(call, self, dims, keep_dims);
    fold(call, combine, self, dims);
  });
  ops.define(name + ".dim", [combine](Call& call, const Tensor& self, int64_t dim, bool keep_dims) {
    check<WithIndex>(call, self, dim, keep_dims);
    const Rows rows(call, self.sizes(), dim);
    const Expr extreme = rows.reduce(combine, rows.read(self));
    call.write(call.output(1), find_column(rows, rows.read(self), extreme));
    call.write(call.output(0), extreme);
  });
  ops.define("arg" + name, [combine](Call& call, const Tensor& self, std::optional<int64_t> dim, bool keep_dims) {
    check<Index>(call, self, dim, keep_dims);
    const Rows rows(call, self.sizes(), dim ? Dims{*dim} : Dims());
    if (combine == Op::Maximum && dtype_of(self) != DType::I64) {
      return call.write(call.output(), column_of_key(rows.reduce(combine, ranking_key(rows, rows.read(self), true))));
    }
    call.write(call.output(), find_column(rows, rows.read(self), rows.reduce(combine, rows.read(self))));
  });
}

template <class Whole, class Along, class AlongSeveral>
void define_truth_fold(Registry& ops, const std::string& name, Op combine) {
  ops.define(name, [combine](Call& call, const Tensor& self) {
    check<Whole>(call, self);
    fold_truth(call, combine, self, std::nullopt);
  });
  ops.define(name + ".dim", [combine](Call& call, const Tensor& self, int64_t dim, bool keep_dims) {
    check<Along>(call, self, dim, keep_dims);
    fold_truth(call, combine, self, dim);
  });
  ops.define(name + ".dims", [combine](Call& call, const Tensor& self, const OptionalDims& dims, bool keep_dims) {
    check<AlongSeveral>(call, self, view_of(dims), keep_dims);
    // Here alone, an empty list means no dimension.
    if (dims && dims->empty()) return call.write(call.output(), cast(call.read(self), DType::Bool));
    fold_truth(call, combine, self, view_of(dims));
  });
}

void is_in(Call& call, const Tensor& elements, const Tensor& candidates, bool unique, bool invert) {
  constexpr int64_t kMostComparisons = int64_t{1} << 34;
  check<structured_isin_Tensor_Tensor>(call, elements, candidates, unique, invert);
  if (elements.numel() * candidates.numel() > kMostComparisons) fail<Unsupported>("for sets this large");
  const DType dtype = dtype_of(c10::promoteTypes(elements.scalar_type(), candidates.scalar_type()));
  const Rows rows(call, {elements.numel(), candidates.numel()}, 1);
  const Expr found = rows.reduce(
      Op::Maximum, equal(cast(rows.spread(call.read(elements)), dtype), cast(rows.tile(call.read(candidates)), dtype)));
  call.write(call.output(), invert ? ~found : found);
}

}  // namespace

void define_reduction_ops(Registry& ops) {
  ops.define("sum.dim_IntList",
             [](Call& call, const Tensor& self, const OptionalDims& dims, bool keep_dims, OptionalType dtype) {
               check<structured_sum_dim_IntList>(call, self, view_of(dims), keep_dims, dtype);
               fold(call, Op::Add, self, view_of(dims));
             });
  ops.define("prod.dim_int", [](Call& call, const Tensor& self, int64_t dim, bool keep_dims, OptionalType dtype) {
    check<structured_prod_dim_int>(call, self, dim, keep_dims, dtype);
    fold(call, Op::Mul, self, dim);
  });
  ops.define("prod", [](Call& call, const Tensor& self, OptionalType dtype) {
    call.set_output({}, self.options().dtype(dtype.value_or(
                            at::isIntegralType(self.scalar_type(), true) ? at::kLong : self.scalar_type())));
    fold(call, Op::Mul, self, std::nullopt);
  });
  ops.define("mean.dim", &mean);
  for (const std::string name : {"var", "std", "var_mean", "std_mean"}) {
    ops.define(name + ".correction", [name](Call& call, const Tensor& self, const OptionalDims& dims,
                                            const std::optional<at::Scalar>& correction, bool keep_dims) {
      deviation(call, self, dims, correction, keep_dims, name.starts_with("std"), name.ends_with("mean"));
    });
  }
  ops.define("nansum", &sum_without_nan);
  ops.define("count_nonzero.dim_IntList", [](Call& call, const Tensor& self, const Dims& dims) {
    const Rows rows(call, self.sizes(), dims);
    const Expr count = rows.reduce(Op::Add, cast(cast(rows.read(self), DType::Bool), DType::I32));
    call.write(call.set_output(rows.reduced_shape(false), self.options().dtype(at::kLong)), count);
  });
  ops.define("aminmax", [](Call& call, const Tensor& self, std::optional<int64_t> dim, bool keep_dims) {
    check<structured_aminmax>(call, self, dim, keep_dims);
    const Rows rows(call, self.sizes(), dim ? Dims{*dim} : Dims());
    call.write(call.output(0), rows.reduce(Op::Minimum, rows.read(self)));
    call.write(call.output(1), rows.reduce(Op::Maximum, rows.read(self)));
  });
  ops.define("linalg_vector_norm", &vector_norm);
  ops.define("norm.ScalarOpt_dim",
             [](Call& call, const Tensor& self, const std::optional<at::Scalar>& order, const Dims& dims,
                bool keep_dims) { vector_norm(call, self, order.value_or(2), dims, keep_dims, std::nullopt); });
  ops.define("_cdist_forward", &distances);
  define_extremes<structured_amax, structured_max_dim, structured_argmax>(ops, "max", Op::Maximum);
  define_extremes<structured_amin, structured_min_dim, structured_argmin>(ops, "min", Op::Minimum);
  define_truth_fold<structured_any, structured_any_dim, structured_any_dims>(ops, "any", Op::Maximum);
  define_truth_fold<structured_all, structured_all_dim, structured_all_dims>(ops, "all", Op::Minimum);
  ops.define("isin.Tensor_Tensor", &is_in);
  ops.library().impl("equal", [](const Tensor& self, const Tensor& other) {
    return self.sizes() == other.sizes() && self.eq(other).all().is_nonzero();
  });
}

}  // namespace torchwick::backend
