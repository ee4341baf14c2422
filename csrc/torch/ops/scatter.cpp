#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_reduce_meta.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>
#include <ATen/ops/scatter_reduce_meta.h>

#include "torch/errors.h"
#include "torch/ops/picked.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::IntArrayRef;
using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using Picker = std::function<Picked(const Tensor&)>;

Op fold_named(std::string_view name) {
  if (name == "prod" || name == "multiply") return Op::Mul;
  if (name == "amax" || name == "max") return Op::Maximum;
  return name == "amin" || name == "min" ? Op::Minimum : Op::Add;
}

void fold_into_output(Call& call, const Picker& picks_of, IntArrayRef shape, const Expr& value, std::string_view name,
                      bool include_self) {
  const Tensor& out = call.output();
  const Op combine = fold_named(name);
  // The identity of the compute type may not fit a narrow one. For an extreme, any of the values serves as well.
  const bool extreme = combine == Op::Maximum || combine == Op::Minimum;
  if (!include_self) picks_of(out).assign(call, extreme ? value : identity_of(combine, compute_type(value->dtype)));
  picks_of(out).accumulate(call, shape, combine, value);
  if (name != "mean") return;

  const Tensor counts = new_tensor(out.sizes(), {}, at::kInt, out.device());
  call.write(counts, ir::int32(include_self ? 1 : 0));
  picks_of(counts).accumulate(call, shape, Op::Add, ir::int32(1));
  const Expr total = widened(call.read(out));
  const Expr count = cast(maximum(call.read(counts), ir::int32(1)), total->dtype);
  call.write(out, ir::apply(is_float(total->dtype) ? Op::Div : Op::FloorDiv, {total, count}));
}

// Argument 3, a tensor or a number, for each index.
Expr scattered_value(Call& call, const Tensor& index) {
  const c10::IValue& source = call.argument(3);
  if (!source.isTensor()) return scalar(source.toScalar(), dtype_of(call.output()));
  at::DimVector strides(source.toTensor().strides());
  strides.resize(index.dim(), 0);
  return call.view(source.toTensor(), index.sizes(), strides);
}

template <class Meta, class Source>
void scatter(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Source& source) {
  check<Meta>(call, self, dim, index, source);
  copy_to_output(call, self);
  if (index.numel() == 0) return;
  pick(call, call.output(), at::maybe_wrap_dim(dim, self.dim()), index.sizes(), call.read(index))
      .assign(call, scattered_value(call, index));
}

void scatter_folding(Call& call, const Tensor& self, int64_t dim, const Tensor& index, std::string_view name,
                     bool include_self) {
  copy_to_output(call, self);
  if (index.numel() == 0) return;
  const Picker picks_of = [&](const Tensor& target) {
    return pick_each(call, target, at::maybe_wrap_dim(dim, self.dim()), index.sizes(), call.read(index));
  };
  fold_into_output(call, picks_of, index.sizes(), scattered_value(call, index), name, include_self);
}

template <class Meta, class Source>
void scatter_with_reduce(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Source& source,
                         const std::string& name) {
  check<Meta>(call, self, dim, index, source, name);
  scatter_folding(call, self, dim, index, name, true);
}

void index_folding(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                   const at::Scalar& alpha, std::string_view name, bool include_self) {
  copy_to_output(call, self);
  const at::DimVector shape = written_shape(self, dim, index);
  const Picker picks_of = [&](const Tensor& target) {
    return pick(call, target, dim, shape, index_vector(call, index, dim, shape));
  };
  const Expr value = widened(call.read(source, shape));
  fold_into_output(call, picks_of, shape, alpha.equal(1) ? value : value * scalar(alpha, value->dtype), name,
                   include_self);
}

void embedding_backward(Call& call, const Tensor& gradient, const Tensor& indices, int64_t rows, int64_t padding,
                        bool by_frequency) {
  require_float(gradient, "embedding_backward");
  const at::DimVector shape = {indices.numel(), gradient.size(-1)};
  const Tensor terms = gradient.reshape(shape);
  const Expr index = cast(index_vector(call, indices.flatten(), 0, shape), DType::I64);
  const Tensor& out = call.set_output({rows, shape[1]}, gradient.options());
  call.write(out, real(0));
  const Picker picks_of = [&](const Tensor& target) {
    return pick(call, target, 0, shape, index).only_where(~equal(index, ir::constant(padding, DType::I64)));
  };
  fold_into_output(call, picks_of, shape, call.read(terms), by_frequency ? "mean" : "sum", !by_frequency);
}

void limit_row_norms(Call& call, const Tensor& self, const Tensor& indices, double most, double p) {
  require_float(self, "embedding_renorm_");
  TORCH_CHECK(self.dim() == 2, "embedding_renorm_ takes a matrix, not a tensor of shape ", self.sizes());
  const Tensor chosen = indices.flatten();
  const Tensor rows = self.index_select(0, chosen).renorm(p, 0, most);
  pick(call, self, 0, rows.sizes(), index_vector(call, chosen, 0, rows.sizes())).assign(call, call.read(rows));
}

void count_bins(Call& call, const Tensor& self, const OptionalTensor& weights, int64_t least) {
  TORCH_CHECK(self.dim() == 1 && at::isIntegralType(self.scalar_type(), false) && least >= 0 &&
                  (self.numel() == 0 || self.min().item<int64_t>() >= 0),
              "bincount only supports 1-d non-negative integral inputs, and a minlength of 0 or more");
  const bool weighs = is_given(weights) && self.numel() > 0;
  TORCH_CHECK(!weighs || weights->sizes() == self.sizes(), "weights should be 1-d and have the same length as input");
  if (weighs && weights->scalar_type() != at::kFloat) fail<Unsupported>("with sums in float64");
  const int64_t bins = self.numel() > 0 ? std::max(self.max().item<int64_t>() + 1, least) : least;
  const Tensor& out = call.set_output({bins}, self.options().dtype(weighs ? at::kFloat : at::kLong));
  call.write(out, ir::int32(0));
  pick(call, out, 0, self.sizes(), call.read(self))
      .accumulate(call, self.sizes(), Op::Add, weighs ? call.read(weights.value()) : ir::constant(1, DType::I64));
}

// The CPU refuses integers, which transformers counts on every accelerator.
void count_in_equal_bins(Call& call, const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  if (!at::isIntegralType(self.scalar_type(), false)) fail<Unsupported>("for floats");
  TORCH_CHECK(bins > 0, "bins must be > 0, but got ", bins);
  int64_t low = min.toLong();
  int64_t high = max.toLong();
  if (low == high && self.numel() > 0) {
    low = self.min().item<int64_t>();
    high = self.max().item<int64_t>();
  }
  TORCH_CHECK(low <= high, "max must be larger than min");
  TORCH_CHECK(low >= INT32_MIN && high <= INT32_MAX, "histc takes a range of 32-bit integers on webgpu");
  if (low == high) std::tie(low, high) = std::pair(low - 1, high + 1);

  const auto number = [](int64_t value) { return ir::constant(value, DType::I64); };
  const Tensor& out = call.set_output({bins}, self.options());
  call.write(out, ir::int32(0));
  const Expr value = cast(call.read(self), DType::I64);
  const Expr inside = minimum(maximum(value, number(low)), number(high));
  const Expr bin = ir::apply(Op::FloorDiv, {(inside - number(low)) * number(bins), number(high - low)});
  pick(call, out, 0, {self.numel()}, minimum(bin, number(bins - 1)))
      .accumulate(call, {self.numel()}, Op::Add, cast(equal(value, inside), dtype_of(out)));
}

}  // namespace

void define_scatter_ops(Registry& ops) {
  ops.define("scatter.src", &scatter<structured_scatter_src, Tensor>);
  ops.define("scatter.value", &scatter<structured_scatter_value, at::Scalar>);
  ops.define("scatter.reduce", &scatter_with_reduce<structured_scatter_reduce, Tensor>);
  ops.define("scatter.value_reduce", &scatter_with_reduce<structured_scatter_value_reduce, at::Scalar>);
  ops.define("scatter_add", [](Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
    check<structured_scatter_add>(call, self, dim, index, source);
    scatter_folding(call, self, dim, index, "sum", true);
  });
  ops.define("scatter_reduce.two", [](Call& call, const Tensor& self, int64_t dim, const Tensor& index,
                                      const Tensor& source, const std::string& name, bool include_self) {
    check<structured_scatter_reduce_two>(call, self, dim, index, source, name, include_self);
    scatter_folding(call, self, dim, index, name, include_self);
  });
  ops.define("index_add", [](Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                             const at::Scalar& alpha) {
    dim = check<structured_index_add>(call, self, dim, index, source, alpha).dim;
    index_folding(call, self, dim, index, source, alpha, "sum", true);
  });
  ops.define("index_reduce", [](Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                                const std::string& name, bool include_self) {
    dim = check<structured_index_reduce>(call, self, dim, index, source, name, include_self).dim;
    index_folding(call, self, dim, index, source, 1, name, include_self);
  });
  ops.define("bincount", &count_bins);
  ops.define("histc", &count_in_equal_bins);
  ops.define("embedding_renorm_", &limit_row_norms);
  ops.define("embedding_dense_backward", &embedding_backward);
}

}  // namespace torchwick::backend
