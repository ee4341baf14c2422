#include <cmath>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/vision/samples.h"

// torchvision's ops on boxes.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::int32;
using ir::Op;

// Boxes whose fates are settled together. A round compares all their pairs.
constexpr int64_t kBoxesAtOnce = 2048;
constexpr int64_t kFirstRounds = 8;
constexpr int64_t kMostTaps = int64_t{1} << 28;

// Over (boxes, others): whether their intersection over their union passes the threshold.
Expr overlap(Call& call, const Tensor& boxes, const Tensor& others, double threshold) {
  const std::array shape = {boxes.size(0), others.size(0)};
  const auto own = [&](int64_t side) { return widened(call.read(boxes.narrow(1, side, 1), shape)); };
  const auto other = [&](int64_t side) { return widened(call.read(others.select(1, side), shape)); };
  const auto shared = [&](int64_t d) {
    return maximum(minimum(own(d + 2), other(d + 2)) - maximum(own(d), other(d)), real(0));
  };
  const auto area = [](const auto& box) { return (box(2) - box(0)) * (box(3) - box(1)); };
  const Expr both = shared(0) * shared(1);
  // The CPU compares with the threshold as a double.
  const auto rounded = static_cast<float>(threshold);
  return less(ir::constant(rounded > threshold ? std::nextafter(rounded, -INFINITY) : rounded),
              both / (area(other) + area(own) - both));
}

// A box stays if no better one that stays overlaps it. Each round settles at least one more box, and as a rule nearly
// all, so rounds go on until one changes nothing.
void suppress_within(Call& call, const Tensor& boxes, const Tensor& stays, double threshold) {
  const int64_t count = boxes.size(0);
  const Tensor threats = stays.new_empty({count, count});
  call.write(threats, overlap(call, boxes, boxes, threshold) &
                          less(coordinate({count, count}, 1), coordinate({count, count}, 0)));
  call.run();
  Tensor current = stays;
  Tensor last;
  for (int64_t rounds = kFirstRounds; !last.defined() || !last.equal(current); rounds *= 2) {
    for (int64_t round = 0; round < rounds; ++round) {
      last = std::exchange(current, stays.new_empty({count}));
      const Expr is_beaten =
          call.reduce(Op::Maximum, call.read(threats) & call.read(last, {count, count}), count, count);
      call.write(current, call.read(stays) & ~is_beaten);
      call.run();
    }
  }
  stays.copy_(current);
}

void suppress_non_maxima(Call& call, const Tensor& boxes, const Tensor& scores, double threshold) {
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4 && scores.sizes() == boxes.sizes().slice(0, 1),
              "nms expects boxes of shape (N, 4) and scores of shape (N), but got ", boxes.sizes(), " and ",
              scores.sizes());
  require_float(boxes, "nms");
  const Tensor order = scores.argsort(true, 0, true);
  const Tensor sorted = boxes.index_select(0, order);
  const Tensor stays = order.new_ones(order.sizes(), at::kBool);
  for (int64_t start = 0; start < order.numel(); start += kBoxesAtOnce) {
    const int64_t count = std::min(kBoxesAtOnce, order.numel() - start);
    const Tensor group = sorted.narrow(0, start, count);
    if (start > 0) {
      const Expr threats = overlap(call, group, sorted.narrow(0, 0, start), threshold) &
                           call.read(stays.narrow(0, 0, start), {count, start});
      call.write(stays.narrow(0, start, count), ~call.reduce(Op::Maximum, threats, count, start));
    }
    suppress_within(call, group, stays.narrow(0, start, count), threshold);
  }
  call.deliver(order.masked_select(stays));
}

struct RoiSettings {
  double scale;
  std::array<int64_t, 2> bins;
  // Along each side of a bin. If it is not positive, a box has about one for each pixel.
  int64_t samples;
  bool aligned;
};

// Where each box starts along `dim`, and the length of its bins.
std::pair<Expr, Expr> bins_along(Call& call, const Tensor& rois, const RoiSettings& settings, int64_t dim) {
  const auto side = [&](int64_t column) {
    return widened(call.read(rois.select(1, column))) * real(settings.scale) - real(settings.aligned ? 0.5 : 0);
  };
  const Expr start = side(2 - dim);
  const Expr length = side(4 - dim) - start;
  return {start,
          (settings.aligned ? length : maximum(length, real(1))) / real(static_cast<double>(settings.bins[dim]))};
}

std::array<int64_t, 2> most_samples(Call& call, const Tensor& rois, const RoiSettings& settings) {
  if (settings.samples > 0) return {settings.samples, settings.samples};
  const Tensor most = rois.new_empty({2}, at::kLong);
  for (const int64_t dim : {0, 1}) {
    const Expr count = minimum(unary(Op::Ceil, bins_along(call, rois, settings, dim).second), real(kMostTaps));
    call.write(most[dim], call.reduce(Op::Maximum, where(less(real(1), count), count, real(1)), 1, rois.size(0)));
  }
  call.run();
  const Tensor on_host = most.cpu();
  return {on_host[0].item<int64_t>(), on_host[1].item<int64_t>()};
}

// Empty if there is nothing to sample.
std::optional<Samples> roi_samples(Call& call, const Tensor& values, at::IntArrayRef images, const Tensor& rois,
                                   const RoiSettings& settings) {
  require_float(values, "roi_align");
  TORCH_CHECK(images.size() == 4 && rois.dim() == 2 && rois.size(1) == 5,
              "roi_align expects images of four dimensions and boxes of shape (K, 5), but got ", images, " and ",
              rois.sizes());
  TORCH_CHECK(values.dtype() == rois.dtype(), "roi_align expects images and boxes of one dtype, but got ",
              values.dtype(), " and ", rois.dtype());
  const int64_t boxes = rois.size(0);
  const int64_t bins = settings.bins[0] * settings.bins[1];
  if (boxes * bins * c10::multiply_integers(images) == 0) return std::nullopt;
  const std::array most = most_samples(call, rois, settings);
  if (most[0] * most[1] > kMostTaps / (4 * boxes * bins))
    fail<Unsupported>("for over {} samples of a channel", kMostTaps / 4);

  const std::array<int64_t, 7> shape = {boxes, settings.bins[0], settings.bins[1], most[0], 2, most[1], 2};
  const Samples::Counts counts{boxes, bins, 4 * most[0] * most[1]};
  const ir::IndexMap of_box = {ir::repeating(boxes, bins * counts.taps, 1)};
  std::vector<Neighbour> neighbours;
  for (const int64_t dim : {0, 1}) {
    const auto [start, length] = bins_along(call, rois, settings, dim);
    const Expr bin = reindex(call.stored(length, boxes), of_box);
    const Expr count = settings.samples > 0 ? real(static_cast<double>(settings.samples)) : unary(Op::Ceil, bin);
    const Expr sample = cast(coordinate(shape, 3 + 2 * dim), DType::F32);
    const Expr position = reindex(start, of_box) + cast(coordinate(shape, 1 + dim), DType::F32) * bin +
                          (sample + real(0.5)) * bin / count;
    const auto size = static_cast<double>(images[dim + 2]);
    const Expr counts_in = less(sample, count) & less_equal(real(-1), position) & less_equal(position, real(size));
    const Neighbour near =
        linear_neighbour(minimum(maximum(position, real(0)), real(size - 1)), coordinate(shape, 4 + 2 * dim));
    neighbours.push_back({where(counts_in, near.pixel, real(-1)), where(counts_in, near.weight / count, real(0)), {}});
  }
  const Expr image =
      ir::apply(Op::CheckIndex, {cast(call.read(rois.select(1, 0)), DType::I64), int32(0), int32(images[0])});
  return Samples(call, images, counts, reindex(call.stored(image, boxes), of_box), neighbours);
}

void roi_align(Call& call, const Tensor& input, const Tensor& rois, double scale, int64_t height, int64_t width,
               int64_t samples, bool aligned) {
  const auto points = roi_samples(call, input, input.sizes(), rois, {scale, {height, width}, samples, aligned});
  call.write(call.set_output({rois.size(0), input.size(1), height, width}, input.options()),
             points ? points->read(input) : real(0));
}

void roi_align_backward(Call& call, const Tensor& gradient, const Tensor& rois, double scale, int64_t height,
                        int64_t width, int64_t images, int64_t channels, int64_t image_height, int64_t image_width,
                        int64_t samples, bool aligned) {
  const std::array shape = {images, channels, image_height, image_width};
  const auto points = roi_samples(call, gradient, shape, rois, {scale, {height, width}, samples, aligned});
  call.write(call.set_output(shape, gradient.options()), points ? points->to_images(call.read(gradient)) : real(0));
}

}  // namespace

void define_box_ops(Registry& /*ops*/) {
  auto* library =
      new torch::Library(torch::Library::IMPL, "torchvision", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  Registry::define_in(*library, "nms", Registry::boxed(&suppress_non_maxima));
  Registry::define_in(*library, "roi_align", Registry::boxed(&roi_align));
  Registry::define_in(*library, "_roi_align_backward", Registry::boxed(&roi_align_backward));
}

}  // namespace torchwick::backend
