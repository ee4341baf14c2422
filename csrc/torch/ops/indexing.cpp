#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/index_meta.h>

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
using Indices = c10::List<std::optional<Tensor>>;

void check_output_is_apart(const Call& call, const Tensor& self, const Tensor& index) {
  if (call.form() != Form::Out) return;
  at::assert_no_internal_overlap(call.output());
  at::assert_no_overlap(call.output(), self);
  at::assert_no_overlap(call.output(), index);
}

void index_select(Call& call, const Tensor& self, int64_t dim, const Tensor& index) {
  check_output_is_apart(call, self, index);
  dim = at::maybe_wrap_dim(dim, self.dim());
  const at::DimVector shape = with_size(self.sizes(), dim, index.numel());
  const Expr rows = pick(call, self, dim, shape, index_vector(call, index, dim, shape)).elements();
  call.write(call.set_output(shape, self.options()), rows);
}

void index_copy(Call& call, const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  dim = check<structured_index_copy>(call, self, dim, index, source).dim;
  const at::DimVector shape = written_shape(self, dim, index);
  copy_to_output(call, self);
  pick(call, call.output(), dim, shape, index_vector(call, index, dim, shape)).assign(call, call.read(source, shape));
}

void index_fill(Call& call, const Tensor& self, int64_t dim, const Tensor& index) {
  const c10::IValue& value = call.argument(3);
  TORCH_CHECK(!value.isTensor() || value.toTensor().dim() == 0,
              "index_fill_ only supports a 0-dimensional value tensor");
  dim = at::maybe_wrap_dim(dim, self.dim());
  const at::DimVector shape = written_shape(self, dim, index);
  pick(call, self, dim, shape, index_vector(call, index, dim, shape), true)
      .assign(call, value.isTensor() ? call.read(value.toTensor(), shape) : scalar(value.toScalar(), dtype_of(self)));
}

void gather(Call& call, const Tensor& self, int64_t dim, const Tensor& index, bool sparse_gradient) {
  check<structured_gather>(call, self, dim, index, sparse_gradient);
  if (index.numel() == 0) return;
  call.write(call.output(),
             pick(call, self, at::maybe_wrap_dim(dim, self.dim()), index.sizes(), call.read(index)).elements());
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
  TORCH_CHECK(values.scalar_type() == self.scalar_type(),
              "Index put requires the source and destination dtypes match, got ", self.scalar_type(),
              " for the destination and ", values.scalar_type(), " for the source.");
  const Tensor source = values.is_cpu() && values.numel() == 1 ? values.squeeze() : values;

  // One mask and one value need no list of positions, and so no readback.
  const Tensor mask = indices.size() == 1 ? indices.get(0).value_or(Tensor()) : Tensor();
  if (!accumulate && mask.defined() && mask.scalar_type() == at::kBool && on_webgpu(mask) && source.dim() == 0 &&
      mask.dim() <= self.dim() && self.sizes().slice(0, mask.dim()) == mask.sizes()) {
    at::DimVector strides(mask.strides());
    strides.resize(self.dim(), 0);
    return call.store(call.read(self), call.read(source, self.sizes()), call.view(mask, self.sizes(), strides));
  }
  Call shaped;
  const Picked picked = pick_advanced(call, shaped, self, indices);
  const IntArrayRef shape = shaped.output().sizes();
  const Expr value = call.read(source, shape);
  accumulate ? picked.accumulate(call, shape, Op::Add, value) : picked.assign(call, value);
}

// The elements of `self` with these row-major numbers.
Picked pick_flat(Call& call, const Tensor& self, const Tensor& index) {
  TORCH_CHECK(index.scalar_type() == at::kLong, "Expected a long tensor for index, but got ", index.scalar_type());
  TORCH_CHECK_INDEX(self.numel() > 0 || index.numel() == 0, "tried to index an empty tensor");
  const std::vector<Expr> bounded = {call.read(index), ir::int32(-self.numel()), ir::int32(self.numel())};
  Picked picked(call.view(self, {index.numel()}, {0}));
  if (index.numel() == 0) return picked;
  const Expr number = call.stored(ir::apply(Op::CheckIndex, bounded), index.numel());
  int64_t inner = self.numel();
  for (int64_t d = 0; d < self.dim(); ++d) {
    inner /= self.size(d);
    picked.at(ir::apply(Op::Fmod, {ir::apply(Op::TruncDiv, {number, ir::int32(inner)}), ir::int32(self.size(d))}),
              self.size(d), self.stride(d));
  }
  return picked.only_where(ir::apply(Op::InRange, bounded));
}

void take(Call& call, const Tensor& self, const Tensor& index) {
  check_output_is_apart(call, self, index);
  const Expr elements = pick_flat(call, self, index).elements();
  call.write(call.set_output(index.sizes(), self.options()), elements);
}

void put(Call& call, const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  TORCH_CHECK(self.dtype() == source.dtype(), "put_(): self and source expected to have the same dtype");
  TORCH_CHECK_INDEX(source.numel() == index.numel(), "put_(): source and index must have the same number of elements");
  at::assert_no_internal_overlap(self);
  const Picked picked = pick_flat(call, self, index);
  accumulate ? picked.accumulate(call, {index.numel()}, Op::Add, call.read(source))
             : picked.assign(call, call.read(source));
}

void masked_scatter(Call& call, const Tensor& self, const Tensor& mask, const Tensor& source) {
  TORCH_CHECK(self.dtype() == source.dtype(), "masked_scatter: expected self and source to have same dtypes");
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_scatter_ only supports boolean masks, but got ", mask.dtype());
  at::assert_no_internal_overlap(self);
  const Expr place = call.read(self);
  const Expr chosen = call.read(mask, self.sizes());
  if (self.numel() == 0) return;
  if (source.numel() == 0) {
    TORCH_CHECK(!mask.any().is_nonzero(), "Number of elements of source < number of ones in mask");
    return;
  }
  const Tensor ranks = mask.expand(self.sizes()).flatten().cumsum(0, at::kInt);
  const Tensor flat = source.flatten();
  const Expr rank = where(chosen, call.read(ranks) - ir::int32(1), ir::int32(0));
  call.store(place, pick(call, flat, 0, {self.numel()}, rank).elements(), chosen);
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
  check_output_is_apart(call, self, mask);
  const at::DimVector shape = at::infer_size_dimvector(self.sizes(), mask.sizes());
  const Tensor positions = mask.expand(shape).flatten().nonzero().squeeze(1);
  index_select(call, self.expand(shape).flatten(), 0, positions);
}

}  // namespace

void define_indexing_ops(Registry& ops) {
  ops.define("index_select", &index_select);
  ops.define("index_copy", &index_copy);
  ops.define("index_fill_.int_Scalar", &index_fill);
  ops.define("index_fill_.int_Tensor", &index_fill);
  ops.define("gather", &gather);
  ops.define("take", &take);
  ops.define("put_", &put);
  ops.define("masked_scatter_", &masked_scatter);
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
