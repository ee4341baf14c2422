#include "torch/ops/vision/samples.h"

#include "runtime/devices.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::int32;
using ir::Op;

Neighbour linear_neighbour(const Expr& position, const Expr& tap) {
  const Expr before = unary(Op::Floor, position);
  const Expr is_after = less(int32(0), tap);
  return {before + cast(tap, DType::F32), where(is_after, position - before, before + real(1) - position),
          where(is_after, real(1), real(-1))};
}

Samples::Samples(Call& call, at::IntArrayRef shape, const Counts& counts, const Expr& image,
                 std::vector<Neighbour> neighbours)
    : call_(call),
      shape_(shape),
      counts_(counts),
      channels_(shape[1]),
      area_(c10::multiply_integers(shape.slice(2))),
      neighbours_(std::move(neighbours)) {
  Expr offset = image * int32(channels_);
  Expr is_inside;
  for (size_t d = 0; d < neighbours_.size(); ++d) {
    const Expr& pixel = neighbours_[d].pixel;
    const Expr fits = less_equal(real(0), pixel) & less(pixel, real(static_cast<double>(shape[d + 2])));
    is_inside = is_inside ? is_inside & fits : fits;
    offset = offset * int32(shape[d + 2]) + cast(pixel, DType::I32);
  }
  offsets_ = table(where(is_inside, offset, int32(-1)));
}

// Computed once, and then seen over (items, channels, points, taps).
Expr Samples::table(const Expr& value) const {
  const int64_t each = counts_.points * counts_.taps;
  return reindex(call_.stored(value, counts_.items * each), {ir::repeating(counts_.items, channels_, each)});
}

Expr Samples::weights(std::optional<size_t> sloping) const {
  Expr product;
  for (size_t d = 0; d < neighbours_.size(); ++d) {
    const Expr& factor = d == sloping ? neighbours_[d].slope : neighbours_[d].weight;
    product = product ? product * factor : factor;
  }
  return table(product);
}

Picked Samples::pixels(const Expr& images) const {
  const ir::Layout channels({{counts_.items, 0}, {channels_, area_}, {counts_.points * counts_.taps, 0}});
  return Picked(reindex(images, {channels}))
      .at(maximum(offsets_, int32(0)), images->count() - (channels_ - 1) * area_, 1)
      .only_where(less_equal(int32(0), offsets_));
}

Expr Samples::terms(const Tensor& images, std::optional<size_t> sloping) const {
  const Expr dense = images.is_contiguous() ? call_.read(images) : call_.stored(call_.read(images), images.numel());
  Expr values = pixels(dense).elements();
  // A reduction cannot read a window of the images at a time, as a map can.
  const Capabilities& capabilities = runtime::open_device(images.device().index()).capabilities();
  const auto bytes = static_cast<int64_t>(images.nbytes());
  if (bytes > capabilities.longest_window(bytes)) values = call_.stored(values, values->count());
  return where(less_equal(int32(0), offsets_), widened(values), real(0)) * weights(sloping);
}

Expr Samples::at_each_tap(const Expr& samples) const {
  return reindex(widened(samples), {ir::repeating(counts_.items * channels_ * counts_.points, counts_.taps, 1)});
}

Expr Samples::read(const Tensor& images) const {
  return call_.reduce(Op::Add, terms(images, {}), counts_.items * channels_ * counts_.points, counts_.taps);
}

Expr Samples::to_images(const Expr& gradient) const {
  Expr total = call_.stored(real(0), c10::multiply_integers(shape_));
  pixels(total).accumulate(call_, {counts_.items, channels_, counts_.points, counts_.taps}, Op::Add,
                           at_each_tap(gradient) * weights({}));
  return total;
}

Expr Samples::to_points(const Tensor& images, const Expr& gradient, std::optional<size_t> dim) const {
  const auto [items, points, taps] = counts_;
  const ir::Layout by_point(
      {{items, channels_ * points * taps}, {points, taps}, {channels_, points * taps}, {taps, 1}});
  return call_.reduce(Op::Add, reindex(terms(images, dim) * at_each_tap(gradient), {by_point}), items * points,
                      channels_ * taps);
}

}  // namespace torchwick::backend
