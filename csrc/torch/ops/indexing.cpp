#include <ATen/ExpandUtils.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/index_meta.h>
#include <ATen/ops/scatter_meta.h>

#include <numeric>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::IntArrayRef;
using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using Indices = c10::List<std::optional<Tensor>>;

// Elements picked by indices that are data. A bad index is reported, reads element 0 and writes nothing.
class Picked {
 public:
  // `origin` has stride 0 along what the indices pick.
  explicit Picked(Expr origin) : origin_(std::move(origin)) {}

  Picked& along(const Expr& index, int64_t size, int64_t stride, bool allow_negative = false) {
    TORCH_CHECK_INDEX(size > 0 || origin_->count() == 0, "index is out of bounds for a dimension of size 0");
    const std::vector<Expr> bounded = {cast(index, DType::I64), ir::int32(allow_negative ? -size : 0), ir::int32(size)};
    const Expr step = ir::apply(Op::CheckIndex, bounded) * ir::int32(stride);
    offset_ = offset_ ? offset_ + step : step;
    valid_ = valid_ ? valid_ & ir::apply(Op::InRange, bounded) : ir::apply(Op::InRange, bounded);
    step_ = std::gcd(step_, stride);
    reach_ += (size - 1) * stride;
    return *this;
  }

  Expr elements() const {
    TORCH_CHECK(reach_ < (int64_t{1} << 31), "webgpu kernels index at most 2^31 - 1 elements; split the tensor");
    return offset_ ? offset_by(origin_, offset_, std::max<int64_t>(step_, 1), reach_) : origin_;
  }

  void assign(Call& call, const Expr& value) const { call.store(elements(), value, valid_); }

 private:
  Expr origin_;
  Expr offset_;
  Expr valid_;
  int64_t step_ = 0;
  int64_t reach_ = 0;
};

// The elements of `tensor`, over `shape`, whose coordinate along `dim` is `index`.
Picked pick(Call& call, const Tensor& tensor, int64_t dim, IntArrayRef shape, const Expr& index,
            bool allow_negative = false) {
  at::DimVector strides(tensor.strides());
  strides.resize(shape.size(), 0);
  const int64_t stride = strides.empty() ? 0 : std::exchange(strides[dim], 0);
  return Picked(call.view(tensor, shape, strides))
      .along(index, tensor.dim() > 0 ? tensor.size(dim) : 1, stride, allow_negative);
}

// A vector of indices, laid along `dim` of `shape`.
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

void copy_to_output(Call& call, const Tensor& self) {
  if (call.form() != Form::InPlace) call.write(call.output(), call.read(self));
}

void index_select(Call& call, const Tensor& self, int64_t dim, const Tensor& index) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  const at::DimVector shape = with_size(self.sizes(), dim, index.numel());
  const Expr rows = pick(call, self, dim, shape, index_vector(call, index, dim, shape)).elements();
  call.write(call.set_output(shape, self.options()), rows);
}

void index_copy(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  dim = check<structured_index_copy>(call, self, dim, index, source).dim;
  const at::DimVector shape =
      self.dim() > 0 ? with_size(self.sizes(), dim, index.numel()) : at::DimVector{index.numel()};
  copy_to_output(call, self);
  pick(call, call.output(), dim, shape, index_vector(call, index, dim, shape)).assign(call, call.read(source, shape));
}

void index_fill(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const at::Scalar& value) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  const at::DimVector shape =
      self.dim() > 0 ? with_size(self.sizes(), dim, index.numel()) : at::DimVector{index.numel()};
  pick(call, self, dim, shape, index_vector(call, index, dim, shape), true).assign(call, scalar(value, dtype_of(self)));
}

void gather(Call& call, const Tensor& self, int64_t dim, const Tensor& index, bool sparse_gradient) {
  check<structured_gather>(call, self, dim, index, sparse_gradient);
  if (index.numel() == 0) return;
  call.write(call.output(),
             pick(call, self, at::maybe_wrap_dim(dim, self.dim()), index.sizes(), call.read(index)).elements());
}

template <class Meta, class Source>
void scatter(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Source& source) {
  check<Meta>(call, self, dim, index, source);
  copy_to_output(call, self);
  if (index.numel() == 0) return;
  Expr value;
  if constexpr (std::is_same_v<Source, Tensor>) {
    at::DimVector strides(source.strides());
    strides.resize(index.dim(), 0);
    value = call.view(source, index.sizes(), strides);
  } else {
    value = scalar(source, dtype_of(self));
  }
  pick(call, call.output(), at::maybe_wrap_dim(dim, self.dim()), index.sizes(), call.read(index)).assign(call, value);
}

// PyTorch's meta function does NumPy's rules: it sets `shaped`'s output, and leaves operands that broadcast to it.
Picked pick_advanced(Call& call, Call& shaped, const Tensor& self, const Indices& indices) {
  Checked<structured_index_Tensor> checked(shaped);
  const auto indexed = checked.meta(self, indices);
  const IntArrayRef shape = shaped.output().sizes();
  Picked picked(call.read(checked.input(0), shape));
  for (int i = 1; i < checked.ninputs(); ++i) {
    picked.along(call.read(checked.input(i), shape), indexed.sizes[i - 1], indexed.strides[i - 1] / self.element_size(),
                 true);
  }
  return picked;
}

void index_put(Call& call, const Tensor& self, const Indices& indices, const Tensor& values, bool accumulate) {
  if (accumulate) fail<Unsupported>("with accumulate=True");
  TORCH_CHECK(values.scalar_type() == self.scalar_type(),
              "Index put requires the source and destination dtypes match, got ", self.scalar_type(),
              " for the destination and ", values.scalar_type(), " for the source.");
  const Tensor source = values.is_cpu() && values.numel() == 1 ? values.view({}) : values;

  // One mask and one value need no list of positions, and so no readback.
  const Tensor mask = indices.size() == 1 ? indices.get(0).value_or(Tensor()) : Tensor();
  if (mask.defined() && mask.scalar_type() == at::kBool && on_webgpu(mask) && source.dim() == 0 &&
      mask.dim() <= self.dim() && self.sizes().slice(0, mask.dim()) == mask.sizes()) {
    at::DimVector strides(mask.strides());
    strides.resize(self.dim(), 0);
    return call.store(call.read(self), call.read(source, self.sizes()), call.view(mask, self.sizes(), strides));
  }
  Call shaped;
  const Picked picked = pick_advanced(call, shaped, self, indices);
  picked.assign(call, call.read(source, shaped.output().sizes()));
}

void nonzero(Call& call, const Tensor& self) {
  const Tensor ranks = self.ne(0).flatten().cumsum(0, at::kInt);
  const int64_t count = self.numel() > 0 ? ranks[-1].item<int64_t>() : 0;
  const Tensor& out = call.set_output({count, self.dim()}, self.options().dtype(at::kLong));
  for (int64_t dim = 0; dim < self.dim() && count > 0; ++dim) {
    const Expr first_row = call.view(out.select(1, dim), {self.numel()}, {0});
    const int64_t stride = out.stride(0);
    call.store(
        offset_by(first_row, (call.read(ranks) - ir::int32(1)) * ir::int32(stride), stride, stride * (count - 1)),
        coordinate(self.sizes(), dim), cast(call.read(self), DType::Bool));
  }
}

void masked_select(Call& call, const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const at::DimVector shape = at::infer_size_dimvector(self.sizes(), mask.sizes());
  const Tensor positions = mask.expand(shape).flatten().nonzero().squeeze(1);
  index_select(call, self.expand(shape).flatten(), 0, positions);
}

}  // namespace

void define_indexing_ops(Registry& ops) {
  ops.define("index_select", &index_select);
  ops.define("index_copy", &index_copy);
  ops.define("index_fill_.int_Scalar", &index_fill);
  ops.define("gather", &gather);
  ops.define("scatter.src", &scatter<structured_scatter_src, Tensor>);
  ops.define("scatter.value", &scatter<structured_scatter_value, at::Scalar>);
  ops.define("index.Tensor", [](Call& call, const Tensor& self, const Indices& indices) {
    TORCH_CHECK(on_webgpu(self), "indices should be either on cpu or on the same device as the indexed tensor (",
                self.device(), ")");
    const Expr elements = pick_advanced(call, call, self, indices).elements();
    call.write(call.output(), elements);
  });
  ops.define("_index_put_impl_", &index_put);
  ops.define("nonzero", &nonzero);
  ops.define("masked_select", &masked_select);
}

}  // namespace torchwick::backend
