#include <ATen/native/GridSamplerUtils.h>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/taps.h"
#include "torch/ops/vision/samples.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;
using ir::Op;
using Interpolation = at::native::detail::GridSamplerInterpolation;
using Border = at::native::detail::GridSamplerPadding;

// A coordinate in pixels, and its derivative by the grid's value.
struct Place {
  Expr position;
  Expr slope;
};

struct GridSettings {
  Interpolation interpolation;
  Border border;
  bool align_corners;

  int64_t taps() const {
    if (interpolation == Interpolation::Bicubic) return 4;
    return interpolation == Interpolation::Nearest ? 1 : 2;
  }
  // The length that -1 to 1 stands for.
  double span(int64_t size) const { return static_cast<double>(align_corners ? size - 1 : size); }
  Place bounded(Place place, int64_t size) const;
  Neighbour neighbour(const Expr& value, const Expr& tap, int64_t size) const;
};

Place GridSettings::bounded(Place place, int64_t size) const {
  if (border == Border::Zeros) return place;
  if (border == Border::Reflection && span(size) > 0) {
    const Expr edge = real(align_corners ? 0 : -0.5);
    const Expr from_edge = place.position - edge;
    const Expr within = ir::apply(Op::Fmod, {unary(Op::Abs, from_edge), real(2 * span(size))});
    const Expr is_returning = less_equal(real(span(size)), within);
    place = {where(is_returning, real(2 * span(size)) - within, within) + edge,
             where(equal(is_returning, less(from_edge, real(0))), place.slope, -place.slope)};
  }
  const Expr last = real(static_cast<double>(size - 1));
  const Expr is_past_first = less(real(0), place.position);
  return {where(is_past_first, minimum(place.position, last), real(0)),
          where(is_past_first & less(place.position, last), place.slope, real(0))};
}

Neighbour GridSettings::neighbour(const Expr& value, const Expr& tap, int64_t size) const {
  const Expr half_span = real(span(size) / 2);
  const Place place{(value + real(1)) * half_span - real(align_corners ? 0 : 0.5), half_span};
  if (interpolation == Interpolation::Bicubic) {
    const Expr pixel = unary(Op::Floor, place.position) + cast(tap, ir::DType::F32) - real(1);
    const Expr x = unary(Op::Abs, place.position - pixel);
    // The derivative of `cubic_weight`.
    const Expr slope =
        where(less_equal(x, real(1)), x * (real(3.75) * x - real(4.5)), (real(7.5) - real(2.25) * x) * x - real(6));
    return {bounded({pixel, half_span}, size).position, cubic_weight(x, -0.75),
            where(less(tap, ir::int32(2)), slope, -slope) * half_span};
  }
  const Place inside = bounded(place, size);
  if (interpolation == Interpolation::Nearest) return {unary(Op::Round, inside.position), real(1), real(0)};
  const Neighbour linear = linear_neighbour(inside.position, tap);
  return {linear.pixel, linear.weight, linear.slope * inside.slope};
}

// Empty if there is nothing to sample.
std::optional<Samples> grid_samples(Call& call, const Tensor& input, const Tensor& grid, const GridSettings& settings) {
  require_float(input, "grid_sample");
  TORCH_CHECK(input.dtype() == grid.dtype(), "grid_sample expects an input and a grid of one dtype, but got ",
              input.dtype(), " and ", grid.dtype());
  if (input.numel() == 0 || grid.numel() == 0) return std::nullopt;
  const int64_t dims = grid.size(-1);
  at::DimVector shape = {grid.numel() / dims};
  shape.append(dims, settings.taps());
  const Samples::Counts counts{grid.size(0), shape[0] / grid.size(0), c10::multiply_integers(shape) / shape[0]};
  std::vector<Neighbour> neighbours;
  for (int64_t d = 0; d < dims; ++d) {
    // A grid lists the last dimension first.
    const Expr value =
        reindex(widened(call.read(grid.select(-1, dims - 1 - d))), {ir::repeating(shape[0], counts.taps, 1)});
    neighbours.push_back(settings.neighbour(value, coordinate(shape, d + 1), input.size(d + 2)));
  }
  return Samples(call, input.sizes(), counts, coordinate({counts.items, counts.points * counts.taps}, 0), neighbours);
}

GridSettings checked_settings(const Tensor& input, const Tensor& grid, int64_t dims, int64_t interpolation,
                              int64_t border, bool align_corners) {
  at::native::check_grid_sampler_common(input, grid);
  TORCH_CHECK(input.dim() == dims + 2 && grid.dim() == dims + 2, "grid_sampler(): expected ", dims + 2,
              "D input and grid, but got shapes ", input.sizes(), " and ", grid.sizes());
  if (dims == 3 && static_cast<Interpolation>(interpolation) == Interpolation::Bicubic) {
    fail<Unsupported>("for bicubic interpolation of volumes");
  }
  return {static_cast<Interpolation>(interpolation), static_cast<Border>(border), align_corners};
}

template <int64_t kDims>
void grid_sample(Call& call, const Tensor& input, const Tensor& grid, int64_t interpolation, int64_t border,
                 bool align_corners) {
  const auto samples =
      grid_samples(call, input, grid, checked_settings(input, grid, kDims, interpolation, border, align_corners));
  at::DimVector shape(input.sizes().slice(0, 2));
  shape.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
  call.write(call.set_output(shape, input.options()), samples ? samples->read(input) : real(0));
}

template <int64_t kDims>
void grid_sample_backward(Call& call, const Tensor& gradient, const Tensor& input, const Tensor& grid,
                          int64_t interpolation, int64_t border, bool align_corners, std::array<bool, 2> wanted) {
  const auto samples =
      grid_samples(call, input, grid, checked_settings(input, grid, kDims, interpolation, border, align_corners));
  if (wanted[0])
    call.write(call.set_output(input.sizes(), input.options()),
               samples ? samples->to_images(call.read(gradient)) : real(0));
  const Tensor& of_grid = call.set_output(1, grid.sizes(), {}, grid.options());
  for (int64_t d = 0; d < kDims; ++d)
    call.write(of_grid.select(-1, kDims - 1 - d),
               samples ? samples->to_points(input, call.read(gradient), d) : real(0));
}

}  // namespace

void define_grid_sample_ops(Registry& ops) {
  ops.define("grid_sampler_2d", &grid_sample<2>);
  ops.define("grid_sampler_3d", &grid_sample<3>);
  ops.define("grid_sampler_2d_backward", &grid_sample_backward<2>);
  ops.define("grid_sampler_3d_backward", &grid_sample_backward<3>);
}

}  // namespace torchwick::backend
