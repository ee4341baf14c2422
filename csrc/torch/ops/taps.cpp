#include "torch/ops/taps.h"

#include "torch/errors.h"
#include "torch/ops/picked.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;

// One dimension's taps, over the outputs of its pass and then the taps.
struct TapPass {
  TapPass(Call& call, const Taps& taps, const Tensor& input, at::IntArrayRef output_shape, size_t dim)
      : shape(output_shape) {
    shape.push_back(taps.count);
    const auto laid = [&](const Expr& table) {
      return taps.laid(call.stored(table, taps.outputs * taps.count), shape, dim, shape.size() - 1);
    };
    const Expr source = laid(taps.source);
    present = less_equal(ir::int32(0), source);
    if (taps.weight) weight = laid(taps.weight);
    at::DimVector strides(input.strides());
    strides.push_back(0);
    const int64_t stride = std::exchange(strides[dim], 0);
    inputs = Picked(call.view(input, shape, strides))
                 .at(maximum(source, ir::int32(0)), input.sizes()[dim], stride)
                 .only_where(present);
  }

  at::DimVector shape;
  Expr present;
  Expr weight;
  Picked inputs{{}};
};

}  // namespace

Expr Taps::laid(const Expr& table, at::IntArrayRef shape, size_t output_dim, size_t tap_dim) const {
  at::DimVector strides(shape.size(), 0);
  strides[output_dim] = count;
  strides[tap_dim] = 1;
  return reindex(table, {ir::Layout::strided(shape, strides)});
}

void check_spatial(at::IntArrayRef shape, size_t dims, std::string_view op) {
  TORCH_CHECK((shape.size() == dims + 1 || shape.size() == dims + 2) &&
                  c10::multiply_integers(shape.slice(shape.size() - dims - 1)) > 0,
              op, " expects ", dims + 1, " non-empty dimensions after an optional batch, but got shape ", shape);
}

at::DimVector tapped_shape(at::IntArrayRef shape, std::span<const Taps> taps) {
  at::DimVector result(shape.slice(0, shape.size() - taps.size()));
  for (const Taps& each : taps) result.push_back(each.outputs);
  return result;
}

void resample(Call& call, const Tensor& input, std::span<const Taps> taps) {
  const bool weighs = static_cast<bool>(taps[0].weight);
  if (!is_float(dtype_of(input)) && weighs) fail<Unsupported>("for integer tensors");
  const Tensor& out = call.set_output_like(input, tapped_shape(input.sizes(), taps));
  if (out.numel() == 0) return;
  Tensor current = input;
  size_t dim = input.dim() - taps.size();
  for (const Taps& each : taps) {
    const Tensor next = &each == &taps.back() ? out
                                              : new_tensor(with_size(current.sizes(), dim, each.outputs), {},
                                                           weighs ? at::kFloat : input.scalar_type(), input.device());
    const TapPass pass(call, each, current, next.sizes(), dim++);
    const Expr value = pass.inputs.elements();
    call.write(next, weighs ? call.reduce(ir::Op::Add, where(pass.present, widened(value) * pass.weight, real(0)),
                                          next.numel(), each.count)
                            : value);
    current = next;
  }
}

void resample_backward(Call& call, const Tensor& gradient, at::IntArrayRef input_shape, std::span<const Taps> taps) {
  if (!is_float(dtype_of(gradient))) fail<Unsupported>("for integer tensors");
  const at::DimVector expected = tapped_shape(input_shape, taps);
  TORCH_CHECK(gradient.sizes() == at::IntArrayRef(expected), "the gradient has shape ", gradient.sizes(), ", not ",
              at::IntArrayRef(expected));
  const Tensor& out = call.set_output_like(gradient, input_shape);
  if (gradient.numel() == 0) return call.write(out, real(0));
  Tensor current = gradient;
  size_t dim = input_shape.size() - taps.size();
  for (const Taps& each : taps) {
    const Tensor next = new_tensor(with_size(current.sizes(), dim, input_shape[dim]), {}, at::kFloat, out.device());
    call.write(next, real(0));
    const TapPass pass(call, each, next, current.sizes(), dim++);
    const Expr value = widened(call.read(current.unsqueeze(-1), pass.shape));
    pass.inputs.accumulate(call, pass.shape, ir::Op::Add, pass.weight ? value * pass.weight : value);
    current = next;
  }
  call.write(out, call.read(current));
}

}  // namespace torchwick::backend
