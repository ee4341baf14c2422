#include "torch/ops/picked.h"

#include <numeric>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {

using at::IntArrayRef;
using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;

Picked& Picked::along(const Expr& index, int64_t size, int64_t stride, bool allow_negative) {
  TORCH_CHECK_INDEX(size > 0 || origin_->count() == 0, "index is out of bounds for a dimension of size 0");
  const std::vector<Expr> bounded = {cast(index, DType::I64), ir::int32(allow_negative ? -size : 0), ir::int32(size)};
  return at(ir::apply(Op::CheckIndex, bounded), size, stride).only_where(ir::apply(Op::InRange, bounded));
}

Picked& Picked::at(const Expr& coordinate, int64_t size, int64_t stride) {
  const Expr step = coordinate * ir::int32(stride);
  offset_ = offset_ ? offset_ + step : step;
  step_ = std::gcd(step_, stride);
  reach_ += (size - 1) * stride;
  return *this;
}

Picked& Picked::only_where(const Expr& test) {
  valid_ = valid_ ? valid_ & test : test;
  return *this;
}

Expr Picked::moved_from(const Expr& origin, const Expr& offset) const {
  TORCH_CHECK(reach_ < (int64_t{1} << 31), "webgpu kernels index at most 2^31 - 1 elements; split the tensor");
  return offset ? offset_by(origin, offset, std::max<int64_t>(step_, 1), reach_) : origin;
}

// WebGPU has no atomic floats, and atomics would not be repeatable. Sorting brings the picks of one place together.
void Picked::accumulate(Call& call, IntArrayRef shape, Op combine, const Expr& value) const {
  const int64_t count = origin_->count();
  if (count == 0) return;
  std::vector<ir::Axis> axes;
  std::vector<ir::Axis> within_pick;
  int64_t inner = count;
  for (const int64_t size : shape) {
    inner /= size;
    (constant_along(origin_, count / (size * inner), size, inner) ? axes : within_pick).push_back({size, inner});
  }
  const ir::Layout of_pick(axes);
  axes.insert(axes.end(), within_pick.begin(), within_pick.end());
  const ir::Layout by_pick(axes);
  const int64_t picks = of_pick.count();
  const Rows rows(call, {picks, count / picks}, 1);
  const auto rows_at = [&](const Expr& table, const Expr& number) {
    const int64_t width = rows.length();
    return offset_by(reindex(table, {ir::repeating(1, picks, width)}), rows.spread(number * ir::int32(width)), width,
                     count - width);
  };

  const Expr offset = offset_ ? offset_ : ir::int32(0);
  const Expr unsorted = call.stored(reindex(valid_ ? where(valid_, offset, ir::int32(-1)) : offset, {of_pick}), picks);
  const Expr order = sorted_columns(call, Rows(call, {picks}, 0), unsorted, false);
  const Expr keys = call.stored(at_places(unsorted, 1, order, picks), picks);
  const Expr number = coordinate({picks}, 0);

  Expr folded = call.stored(rows_at(call.stored(reindex(widened(value), {by_pick}), count), order), count);
  for (int64_t distance = 1; distance < picks; distance *= 2) {
    const Expr before = maximum(number - ir::int32(distance), ir::int32(0));
    const Expr joins = less_equal(ir::int32(distance), number) & equal(at_places(keys, 1, before, picks), keys);
    folded =
        call.stored(where(rows.spread(joins), ir::apply(combine, {rows_at(folded, before), folded}), folded), count);
  }

  const Expr next = minimum(number + ir::int32(1), ir::int32(picks - 1));
  const Expr is_last = equal(next, number) | ~equal(at_places(keys, 1, next, picks), keys);
  const Expr place = moved_from(reindex(origin_, {by_pick}), rows.spread(maximum(keys, ir::int32(0))));
  call.store(place, call.stored(ir::apply(combine, {widened(place), folded}), count),
             rows.spread(is_last & less_equal(ir::int32(0), keys)));
}

Picked pick(Call& call, const Tensor& tensor, int64_t dim, IntArrayRef shape, const Expr& index, bool allow_negative) {
  at::DimVector strides(tensor.strides());
  strides.resize(shape.size(), 0);
  const int64_t stride = strides.empty() ? 0 : std::exchange(strides[dim], 0);
  return Picked(call.view(tensor, shape, strides))
      .along(index, tensor.dim() > 0 ? tensor.size(dim) : 1, stride, allow_negative);
}

Picked pick_each(Call& call, const Tensor& tensor, int64_t dim, IntArrayRef shape, const Expr& index) {
  Picked picked(call.view(tensor, shape, at::DimVector(shape.size(), 0)));
  for (int64_t d = 0; d < std::min<int64_t>(tensor.dim(), std::ssize(shape)); ++d) {
    if (d != dim) picked.at(coordinate(shape, d), shape[d], tensor.stride(d));
  }
  return tensor.dim() > 0 ? picked.along(index, tensor.size(dim), tensor.stride(dim)) : picked.along(index, 1, 0);
}

Expr index_vector(Call& call, const Tensor& index, int64_t dim, IntArrayRef shape) {
  TORCH_CHECK_INDEX(index.dim() <= 1, "Index is supposed to be a vector");
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt,
              "Expected dtype int32 or int64 for index");
  at::DimVector strides(shape.size(), 0);
  if (!shape.empty() && index.dim() > 0) strides[dim] = index.stride(0);
  return call.view(index, shape, strides);
}

at::DimVector with_size(IntArrayRef sizes, int64_t dim, int64_t size) {
  at::DimVector shape(sizes);
  TORCH_CHECK_INDEX(!shape.empty() || size == 1, "Index to scalar can have only 1 value, got ", size, " value(s)");
  if (!shape.empty()) shape[dim] = size;
  return shape;
}

}  // namespace torchwick::backend
