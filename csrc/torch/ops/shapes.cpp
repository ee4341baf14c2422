#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/cat_meta.h>
#include <ATen/ops/roll_native.h>
#include <ATen/ops/tril_meta.h>
#include <ATen/ops/triu_meta.h>

#include "runtime/devices.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::Expr;

// Each has a binding.
constexpr size_t kMostJoinedParts = 4;

// One expression fuses with its neighbours, but reads every part for each element and cannot be cut into windows.
bool suits_one_expression(std::span<const Tensor> parts, const Tensor& out) {
  const Capabilities& capabilities = runtime::open_device(out.device().index()).capabilities();
  const size_t largest = std::min(32 * kMiB, capabilities.segment_overlap() / 2);
  const auto small = [&](const Tensor& part) {
    return at::detail::computeStorageNbytes(part.sizes(), part.strides(), part.itemsize()) <= largest;
  };
  return small(out) && std::ranges::all_of(parts, small);
}

void cat(Call& call, const std::vector<Tensor>& tensors, int64_t dim) {
  dim = check<structured_cat>(call, at::ITensorListRef(tensors), dim).dim;
  const Tensor& out = call.output();
  const ir::DType dtype = dtype_of(out);
  std::vector<Tensor> parts;
  std::ranges::copy_if(tensors, std::back_inserter(parts), [](const Tensor& part) { return part.numel() > 0; });
  if (parts.empty()) return;

  const int64_t rows = c10::multiply_integers(out.sizes().slice(0, dim));
  const size_t step = suits_one_expression(parts, out) ? kMostJoinedParts : 1;
  int64_t start = 0;
  for (size_t first = 0; first < parts.size(); first += step) {
    std::vector<Expr> values;
    std::vector<int64_t> extents;
    int64_t length = 0;
    for (const Tensor& part : std::span(parts).subspan(first, std::min(step, parts.size() - first))) {
      values.push_back(cast(call.read(part), dtype));
      extents.push_back(part.numel() / rows);
      length += part.size(dim);
    }
    call.write(out.narrow(dim, start, length), ir::concat(std::move(values), std::move(extents), rows));
    start += length;
  }
}

void flip(Call& call, const Tensor& self, const Dims& dims) {
  const auto flipped = at::dim_list_to_bitset(dims, self.dim());
  at::DimVector strides(self.strides());
  Expr offset = ir::int32(0);
  int64_t reach = 0;
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (!flipped[d]) continue;
    offset = offset + (ir::int32(self.size(d) - 1) - coordinate(self.sizes(), d)) * ir::int32(strides[d]);
    reach += (self.size(d) - 1) * std::exchange(strides[d], 0);
  }
  // As on the CPU, the result's dimensions lie in the order of the input's.
  call.write(call.set_output(0, self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()), self.options()),
             offset_by(call.view(self, self.sizes(), strides), offset, 1, reach));
}

template <class Meta, bool kLower>
void triangle(Call& call, const Tensor& self, int64_t diagonal) {
  check<Meta>(call, self, diagonal);
  const Expr above = coordinate(self.sizes(), self.dim() - 1) - coordinate(self.sizes(), self.dim() - 2);
  const Expr edge = ir::int32(std::clamp(diagonal, -self.size(-2), self.size(-1)));
  const Expr kept = kLower ? less_equal(above, edge) : less_equal(edge, above);
  call.write(call.output(), where(kept, call.read(self), ir::constant(0, dtype_of(self))));
}

}  // namespace

void define_shape_ops(Registry& ops) {
  ops.define("cat", &cat);
  ops.library().impl("roll", &at::native::roll);
  ops.define("flip", &flip);
  ops.define("tril", &triangle<structured_tril, true>);
  ops.define("triu", &triangle<structured_triu, false>);
}

}  // namespace torchwick::backend
