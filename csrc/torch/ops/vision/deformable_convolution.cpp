#include <ATen/TensorOperators.h>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/vision/samples.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;

// torchvision's deformable convolution: a matmul with windows that are sampled where the offsets say.
class Deformable {
 public:
  // The arguments of the forward op start at `first`.
  Deformable(Call& call, size_t first)
      : call_(call),
        arguments_(call.arguments().subspan(first)),
        input_(arguments_[0].toTensor()),
        weight_(arguments_[1].toTensor()),
        offset_(arguments_[2].toTensor()),
        mask_(arguments_[3].toTensor()),
        groups_(arguments_[11].toInt()),
        offset_groups_(arguments_[12].toInt()),
        uses_mask_(arguments_[13].toBool()) {
    check();
    images_ = input_.reshape(
        {input_.size(0) * offset_groups_, input_.size(1) / offset_groups_, input_.size(2), input_.size(3)});
  }

  void forward() {
    const Tensor product = filters().matmul(windows(samples())).reshape(output_shape());
    call_.deliver(product + arguments_[4].toTensor().view({-1, 1, 1}));
  }

  void backward(const Tensor& gradient) {
    const Tensor by_group = gradient.reshape({input_.size(0), groups_, weight_.size(0) / groups_, -1});
    call_.deliver(by_group.matmul(windows(samples()).mT()).sum(0).reshape(weight_.sizes()), 1);
    call_.deliver(gradient.sum({0, 2, 3}), 4);

    const Tensor of_windows = filters().mT().matmul(by_group);
    const Samples points = samples();
    const Expr of_samples = masked(widened(call_.read(of_windows)));
    call_.write(call_.set_output(input_.sizes(), input_.options()), points.to_images(of_samples));
    const Tensor& of_offset = call_.set_output(2, offset_.sizes(), {}, offset_.options());
    for (const int64_t dim : {0, 1}) call_.write(along(of_offset, dim), points.to_points(images_, of_samples, dim));
    call_.write(call_.set_output(3, mask_.sizes(), {}, mask_.options()),
                uses_mask_ ? points.to_points(images_, call_.read(of_windows), {}) : real(0));
  }

 private:
  int64_t stride(int64_t dim) const { return arguments_[5 + dim].toInt(); }
  int64_t padding(int64_t dim) const { return arguments_[7 + dim].toInt(); }
  int64_t dilation(int64_t dim) const { return arguments_[9 + dim].toInt(); }
  int64_t window() const { return weight_.size(2) * weight_.size(3); }
  int64_t points() const { return window() * offset_.size(2) * offset_.size(3); }
  Dims output_shape() const { return {input_.size(0), weight_.size(0), offset_.size(2), offset_.size(3)}; }
  Tensor filters() const { return weight_.reshape({groups_, weight_.size(0) / groups_, -1}); }
  static Tensor along(const Tensor& offsets, int64_t dim) { return offsets.slice(1, dim, std::nullopt, 2); }

  void check() const {
    require_float(input_, "deform_conv2d");
    TORCH_CHECK(input_.dim() == 4 && weight_.dim() == 4 && offset_.dim() == 4,
                "deform_conv2d expects tensors of four dimensions");
    TORCH_CHECK(groups_ > 0 && offset_groups_ > 0 && weight_.size(1) * groups_ == input_.size(1) &&
                    weight_.size(0) % groups_ == 0 && input_.size(1) % offset_groups_ == 0,
                "deform_conv2d cannot divide an input of shape ", input_.sizes(), " and a weight of shape ",
                weight_.sizes(), " into ", groups_, " groups and ", offset_groups_, " groups of offsets");
    Dims expected = {input_.size(0), offset_groups_ * window()};
    for (const int64_t dim : {0, 1}) {
      const int64_t room = input_.size(dim + 2) + 2 * padding(dim) - dilation(dim) * (weight_.size(dim + 2) - 1) - 1;
      TORCH_CHECK(stride(dim) > 0 && dilation(dim) > 0 && padding(dim) >= 0 && room >= 0,
                  "deform_conv2d has no output for an input of shape ", input_.sizes());
      expected.push_back(room / stride(dim) + 1);
    }
    TORCH_CHECK(!uses_mask_ || mask_.sizes() == at::IntArrayRef(expected), "deform_conv2d expects a mask of shape ",
                at::IntArrayRef(expected), ", but got ", mask_.sizes());
    expected[1] *= 2;
    TORCH_CHECK(offset_.sizes() == at::IntArrayRef(expected), "deform_conv2d expects offsets of shape ",
                at::IntArrayRef(expected), ", but got ", offset_.sizes());
    if (input_.numel() == 0 || weight_.numel() == 0) fail<Unsupported>("for empty tensors");
  }

  Samples samples() const {
    const std::array<int64_t, 7> shape = {
        images_.size(0), weight_.size(2), weight_.size(3), offset_.size(2), offset_.size(3), 2, 2};
    std::vector<Neighbour> neighbours;
    for (const int64_t dim : {0, 1}) {
      const Expr plain = coordinate(shape, 3 + dim) * ir::int32(stride(dim)) +
                         coordinate(shape, 1 + dim) * ir::int32(dilation(dim)) - ir::int32(padding(dim));
      const Expr shift = reindex(widened(call_.read(along(offset_, dim))), {ir::repeating(shape[0] * points(), 4, 1)});
      neighbours.push_back(linear_neighbour(cast(plain, ir::DType::F32) + shift, coordinate(shape, 5 + dim)));
    }
    return {call_, images_.sizes(), {shape[0], points(), 4}, coordinate(shape, 0), neighbours};
  }

  Expr masked(const Expr& samples) const {
    if (!uses_mask_) return samples;
    return samples * reindex(widened(call_.read(mask_)), {ir::repeating(images_.size(0), images_.size(1), points())});
  }

  // Of the shape (batch, groups, a filter's size, places). It runs the call's nodes.
  Tensor windows(const Samples& samples) const {
    Tensor result = input_.new_empty({input_.size(0), groups_, weight_.size(1) * window(), points() / window()});
    call_.write(result, masked(samples.read(images_)));
    call_.run();
    return result;
  }

  Call& call_;
  std::span<const c10::IValue> arguments_;
  Tensor input_;
  Tensor weight_;
  Tensor offset_;
  Tensor mask_;
  int64_t groups_;
  int64_t offset_groups_;
  bool uses_mask_;
  // Each group of offsets has its channels as an image of their own.
  Tensor images_;
};

}  // namespace

void define_deformable_convolution_ops(Registry& /*ops*/) {
  auto* library =
      new torch::Library(torch::Library::IMPL, "torchvision", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  Registry::define_in(*library, "deform_conv2d", [](Call& call) { Deformable(call, 0).forward(); });
  Registry::define_in(*library, "_deform_conv2d_backward",
                      [](Call& call) { Deformable(call, 1).backward(call.argument(0).toTensor()); });
}

}  // namespace torchwick::backend
