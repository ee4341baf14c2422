#include <cmath>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"
#include "torch/ops/taps.h"

namespace torchwick::backend {
namespace {

using at::IntArrayRef;
using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;

enum class Filter : uint8_t { Nearest, NearestExact, Linear, Cubic, SmoothLinear, SmoothCubic };

// One dimension. `step` is the distance between outputs, in inputs, and is an f32 as on the CPU.
struct Stretch {
  int64_t inputs;
  int64_t outputs;
  float step;
  bool corners_align;

  Expr clamped(const Expr& at) const { return minimum(maximum(at, ir::int32(0)), ir::int32(inputs - 1)); }
  Expr centre(const Taps& taps) const { return (cast(taps.output(), DType::F32) + real(0.5)) * real(step); }
  Expr start(const Taps& taps) const { return cast(taps.output(), DType::F32) * real(step); }
};

Expr tent(const Expr& distance) { return maximum(real(1) - unary(Op::Abs, distance), real(0)); }

Taps nearest_taps(const Stretch& stretch, bool exact) {
  Taps taps(stretch.outputs, 1);
  taps.source = stretch.clamped(cast(exact ? stretch.centre(taps) : stretch.start(taps), DType::I32));
  return taps;
}

Taps blending_taps(const Stretch& stretch, bool linear) {
  Taps taps(stretch.outputs, linear ? 2 : 4);
  Expr at = stretch.corners_align ? stretch.start(taps) : stretch.centre(taps) - real(0.5);
  if (linear) at = stretch.inputs == stretch.outputs ? cast(taps.output(), DType::F32) : maximum(at, real(0));
  const Expr whole = minimum(unary(Op::Floor, at), real(static_cast<double>(stretch.inputs - 1)));
  const Expr away = taps.tap() - ir::int32(linear ? 0 : 1);
  const Expr distance = cast(away, DType::F32) - minimum(at - whole, real(1));
  taps.source = stretch.clamped(cast(whole, DType::I32) + away);
  taps.weight = linear ? tent(distance) : cubic_weight(distance, -0.75);
  return taps;
}

// Against aliasing, the filter widens with the step.
Taps smoothing_taps(Call& call, const Stretch& stretch, bool linear) {
  const float width = std::max(stretch.step, 1.0F);
  const float reach = linear ? width : 2 * width;
  Taps taps(stretch.outputs, 2 * static_cast<int64_t>(std::ceil(reach)) + 1);
  const Expr centre = stretch.centre(taps);
  const auto edge = [&](double side) { return cast(centre + real(side) + real(0.5), DType::I32); };
  const Expr at = maximum(edge(-reach), ir::int32(0)) + taps.tap();
  const Expr present = less(at, minimum(edge(reach), ir::int32(stretch.inputs)));
  const Expr distance = (cast(at, DType::F32) - centre + real(0.5)) / real(width);
  const Expr weight = call.stored(where(present, linear ? tent(distance) : cubic_weight(distance, -0.5), real(0)),
                                  taps.outputs * taps.count);
  const Rows rows(call, {taps.outputs, taps.count}, 1);
  taps.source = where(present, at, ir::int32(-1));
  taps.weight = weight / rows.spread(rows.reduce(Op::Add, weight));
  return taps;
}

// `options` are align_corners, where the filter has it, and then a scale for each dimension.
std::vector<Taps> interpolation_taps(Call& call, Filter filter, size_t dims, IntArrayRef shape, IntArrayRef outputs,
                                     std::span<const c10::IValue> options) {
  TORCH_CHECK(shape.size() == dims + 2 && outputs.size() == dims && std::ranges::min(outputs) > 0,
              "cannot interpolate ", dims, " dimensions of shape ", shape, " to sizes ", outputs);
  check_spatial(shape, dims, "interpolation");
  const bool nearest = filter <= Filter::NearestExact;
  const bool aligns = !nearest && options[0].toBool();
  std::vector<Taps> all;
  for (size_t d = 0; d < dims; ++d) {
    const auto from = static_cast<float>(shape[d + 2]);
    const auto to = static_cast<float>(outputs[d]);
    const double scale = options[d + (nearest ? 0 : 1)].toOptional<double>().value_or(0);
    float step = scale > 0 ? static_cast<float>(1 / scale) : from / to;
    if (aligns) step = to > 1 ? (from - 1) / (to - 1) : 0;
    const Stretch stretch{shape[d + 2], outputs[d], step, aligns};
    if (nearest) {
      all.push_back(nearest_taps(stretch, filter == Filter::NearestExact));
    } else if (filter <= Filter::Cubic) {
      all.push_back(blending_taps(stretch, filter == Filter::Linear));
    } else {
      all.push_back(smoothing_taps(call, stretch, filter == Filter::SmoothLinear));
    }
  }
  return all;
}

// Nearest neighbours at a whole factor only repeat the input, which is a view that the next op can read through.
bool repeat_if_whole(Call& call, const Tensor& self, size_t dims, IntArrayRef outputs) {
  if (self.dim() != std::ssize(outputs) + 2 || outputs.size() != dims || self.numel() == 0) return false;
  Dims shape = self.sizes().slice(0, 2).vec();
  Dims sizes = shape;
  Dims strides = self.strides().slice(0, 2).vec();
  for (size_t d = 0; d < dims; ++d) {
    const int64_t length = self.sizes()[d + 2];
    const int64_t factor = outputs[d] / length;
    const double scale = call.argument(d + 2).toOptional<double>().value_or(0);
    // The CPU rounds other factors' steps, and may then choose another neighbour.
    if (factor <= 0 || factor != next_power_of_two(factor) || outputs[d] != factor * length) return false;
    if (scale > 0 && scale != static_cast<double>(factor)) return false;
    shape.push_back(outputs[d]);
    sizes.insert(sizes.end(), {length, factor});
    strides.insert(strides.end(), {self.strides()[d + 2], 0});
  }
  call.write(call.set_output_like(self, shape), call.view(self, sizes, strides));
  return true;
}

void define_interpolation(Registry& ops, const std::string& name, Filter filter, size_t dims) {
  ops.define(name, [=](Call& call, const Tensor& self, const Dims& outputs) {
    if (filter <= Filter::NearestExact && repeat_if_whole(call, self, dims, outputs)) return;
    resample(call, self, interpolation_taps(call, filter, dims, self.sizes(), outputs, call.arguments().subspan(2)));
  });
  ops.define(name + "_backward", [=](Call& call, const Tensor& gradient, const Dims& outputs, const Dims& shape) {
    resample_backward(call, gradient, shape,
                      interpolation_taps(call, filter, dims, shape, outputs, call.arguments().subspan(3)));
  });
}

}  // namespace

Expr cubic_weight(const Expr& distance, double a) {
  const Expr x = unary(Op::Abs, distance);
  const Expr outer = (((x - real(5)) * x + real(8)) * x - real(4)) * real(a);
  return where(less(x, real(1)), (real(a + 2) * x - real(a + 3)) * x * x + real(1),
               where(less(x, real(2)), outer, real(0)));
}

void define_interpolation_ops(Registry& ops) {
  for (const size_t dims : {1, 2, 3}) {
    define_interpolation(ops, fmt::format("upsample_nearest{}d", dims), Filter::Nearest, dims);
    define_interpolation(ops, fmt::format("_upsample_nearest_exact{}d", dims), Filter::NearestExact, dims);
  }
  define_interpolation(ops, "upsample_linear1d", Filter::Linear, 1);
  define_interpolation(ops, "upsample_bilinear2d", Filter::Linear, 2);
  define_interpolation(ops, "upsample_trilinear3d", Filter::Linear, 3);
  define_interpolation(ops, "upsample_bicubic2d", Filter::Cubic, 2);
  define_interpolation(ops, "_upsample_bilinear2d_aa", Filter::SmoothLinear, 2);
  define_interpolation(ops, "_upsample_bicubic2d_aa", Filter::SmoothCubic, 2);
}

}  // namespace torchwick::backend
