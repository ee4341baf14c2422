#include <ATen/MemoryOverlap.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/result_type.h>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

// Ops that look things up in sorted rows.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;

// Writes the value at one place in each sorted row, and with `indexed` its column.
void write_ranked(Call& call, const Rows& rows, const Tensor& self, const Expr& rank, at::IntArrayRef shape,
                  bool indexed) {
  const Expr value = rows.read(self);
  call.set_output(shape, self.options());
  if (indexed) call.set_output(1, shape, {}, self.options().dtype(at::kLong));
  if (self.numel() == 0) return;
  const Expr columns = call.stored(sorted_columns(call, rows, value, false), self.numel());
  const Expr column = call.stored(at_places(columns, rows.count(), rank, 1), rows.count());
  call.write(call.output(), at_places(call.stored(value, self.numel()), rows.count(), column, 1));
  if (indexed) call.write(call.output(1), column);
}

// NaN sorts last.
Expr middle_rank(const Rows& rows, const Tensor& self, bool skips_nan) {
  const Expr numbers = rows.reduce(Op::Add, cast(~unary(Op::IsNan, rows.read(self)), DType::I32));
  const Expr middle = ir::apply(Op::ShiftRight, {maximum(numbers - ir::int32(1), ir::int32(0)), ir::int32(1)});
  return skips_nan ? middle : where(less(numbers, ir::int32(rows.length())), numbers, middle);
}

void define_median(Registry& ops, const std::string& name, bool skips_nan) {
  ops.define(name, [skips_nan](Call& call, const Tensor& self) {
    const Rows rows(call, self.sizes(), std::nullopt);
    write_ranked(call, rows, self, middle_rank(rows, self, skips_nan), {}, false);
    if (self.numel() == 0) call.output().copy_(self.new_full({}, NAN, at::TensorOptions(at::kCPU).dtype(at::kFloat)));
  });
  ops.define(name + ".dim_values", [skips_nan](Call& call, const Tensor& self, int64_t dim, bool keep_dims) {
    const Rows rows(call, self.sizes(), dim);
    TORCH_CHECK_INDEX(rows.length() > 0, "median(): Expected reduction dim ", dim, " to have non-zero size.");
    write_ranked(call, rows, self, middle_rank(rows, self, skips_nan), rows.reduced_shape(keep_dims), true);
  });
}

void kth_value(Call& call, const Tensor& self, int64_t k, int64_t dim, bool keep_dims) {
  const Rows rows(call, self.sizes(), dim);
  TORCH_CHECK(k >= 1 && k <= rows.length(), "kthvalue(): selected number k out of range for dimension ", dim);
  at::assert_no_overlap(self, call.output());
  write_ranked(call, rows, self, ir::int32(k - 1), rows.reduced_shape(keep_dims), true);
}

// A binary search, one bit of the answer at a time. `sought` is a tensor or a number.
void search(Call& call, const Tensor& sorted, const c10::IValue& sought, bool narrow, bool right) {
  const at::IntArrayRef shape = sought.isTensor() ? sought.toTensor().sizes() : at::IntArrayRef();
  TORCH_CHECK(
      sorted.dim() == 1 || (sorted.dim() > 1 && sorted.dim() == std::ssize(shape) &&
                            sorted.sizes().slice(0, sorted.dim() - 1) == shape.slice(0, shape.size() - 1)),
      "boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries tensor and input value "
      "tensor must match, but got ",
      sorted.sizes(), " and ", shape);
  const DType dtype = dtype_of(sought.isTensor() ? at::result_type(sorted, sought.toTensor())
                                                 : at::result_type(sorted, sought.toScalar()));
  const Expr value =
      sought.isTensor() ? cast(call.read(sought.toTensor(), shape), dtype) : scalar(sought.toScalar(), dtype);
  const Tensor& out = call.set_output(shape, sorted.options().dtype(narrow ? at::kInt : at::kLong));
  if (out.numel() == 0) return;

  const int64_t length = sorted.size(-1);
  const Expr table = call.stored(cast(call.read(sorted), dtype), sorted.numel());
  Expr passed = ir::int32(0);
  for (int64_t step = next_power_of_two(length + 1) / 2; step > 0; step /= 2) {
    const int64_t rows = sorted.numel() / length;
    const Expr further = passed + ir::int32(step);
    const Expr bound = at_places(table, rows, minimum(further, ir::int32(length)) - ir::int32(1), out.numel() / rows);
    const Expr stops = less(ir::int32(length), further) | (right ? less(value, bound) : less_equal(value, bound));
    passed = call.stored(where(stops, passed, further), out.numel());
  }
  call.write(out, passed);
}

void search_sorted(Call& call, const Tensor& sorted) {
  const bool right = call.argument(3).toBool();
  const std::string side = call.argument(4).toOptional<std::string>().value_or(right ? "right" : "left");
  TORCH_CHECK(side == "right" || (side == "left" && !right),
              "side must be 'left' or 'right' and agree with right, but got ", side);
  const OptionalTensor order = call.argument(5).toOptional<Tensor>();
  TORCH_CHECK(!is_given(order) || (order->sizes() == sorted.sizes() && order->scalar_type() == at::kLong),
              "sorter must be a long tensor of the same size as the boundaries");
  search(call, is_given(order) ? sorted.gather(-1, order.value()) : sorted, call.argument(1), call.argument(2).toBool(),
         side == "right");
}

void bucketize(Call& call) {
  const Tensor& boundaries = call.argument(1).toTensor();
  TORCH_CHECK(boundaries.dim() == 1, "boundaries tensor must be 1 dimension, but got dim(", boundaries.dim(), ")");
  search(call, boundaries, call.argument(0), call.argument(2).toBool(), call.argument(3).toBool());
}

void repeat_indices(Call& call, const Tensor& repeats, std::optional<int64_t> total) {
  TORCH_CHECK(repeats.dim() == 1 && (repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt),
              "repeats must be a vector of int32 or int64");
  if (repeats.numel() == 0) return call.deliver(repeats.clone());
  TORCH_CHECK(repeats.ge(0).all().is_nonzero(), "repeats can not be negative");
  const Tensor ends = repeats.cumsum(0);
  const auto count = ends[-1].item<int64_t>();
  TORCH_CHECK(total.value_or(count) == count, "output_size is not the sum of the repeats, ", count);
  search(call, ends, at::arange(count, ends.options()), repeats.scalar_type() == at::kInt, true);
}

// The outputs are the first value of each run of equal ones, the run of each element, and for ops that have
// `with_counts`, the runs' lengths.
void describe_runs(Call& call, const Tensor& self, bool sorts, bool with_inverse, std::optional<bool> with_counts) {
  dtype_of(self);
  Tensor values = self.flatten();
  Tensor order;
  if (sorts) std::tie(values, order) = values.sort();
  const Tensor is_first = values.new_ones({self.numel()}, at::kBool);
  is_first.slice(0, 1).copy_(values.slice(0, 1).ne(values.slice(0, 0, -1)));
  const Tensor starts = is_first.nonzero().flatten();
  call.deliver(values.index_select(0, starts));

  Tensor runs = starts.new_empty({0});
  if (with_inverse) runs = is_first.cumsum(0).sub(1);
  if (with_inverse && sorts) runs = runs.scatter(0, order, runs);
  call.deliver(with_inverse ? runs.view(self.sizes()) : runs, 1);
  if (!with_counts) return;
  call.deliver(*with_counts ? starts.diff(1, 0, {}, starts.new_full({1}, self.numel())) : starts.new_empty({0}), 2);
}

}  // namespace

void define_selection_ops(Registry& ops) {
  define_median(ops, "median", false);
  define_median(ops, "nanmedian", true);
  ops.define("kthvalue.values", &kth_value);
  for (const std::string overload : {".Tensor", ".Scalar"}) {
    ops.define("searchsorted" + overload, &search_sorted);
    ops.define_boxed("bucketize" + overload, &bucketize);
  }
  ops.define("repeat_interleave.Tensor", &repeat_indices);
  ops.define("_unique", [](Call& call, const Tensor& self, bool /*sorted*/, bool with_inverse) {
    describe_runs(call, self, true, with_inverse, std::nullopt);
  });
  ops.define("_unique2", [](Call& call, const Tensor& self, bool /*sorted*/, bool with_inverse, bool with_counts) {
    describe_runs(call, self, true, with_inverse, with_counts);
  });
  ops.define("unique_consecutive",
             [](Call& call, const Tensor& self, bool with_inverse, bool with_counts, std::optional<int64_t> dim) {
               if (dim) fail<Unsupported>("along a dimension");
               describe_runs(call, self, false, with_inverse, with_counts);
             });
}

}  // namespace torchwick::backend
