#pragma once

#include "torch/ops/picked.h"

namespace torchwick::backend {

// Along one dimension of an image, a pixel that a sample takes from.
struct Neighbour {
  // A float, which may lie outside the image.
  ir::Expr pixel;
  ir::Expr weight;
  // The weight's derivative by the sample's coordinate.
  ir::Expr slope;
};

// The pixel before `position` where the i32 `tap` is 0, and the one after it where it is 1.
Neighbour linear_neighbour(const ir::Expr& position, const ir::Expr& tap);

// Reads an image at points that are data, each as a weighed sum of some pixels. Pixels outside it count as zeros.
class Samples {
 public:
  // Each item has its own points, which all channels share.
  struct Counts {
    int64_t items;
    int64_t points;
    int64_t taps;
  };

  // `shape` is (images, channels, spatial dimensions). The i32 `image`, and a neighbour for each spatial dimension, are
  // over (items, points, taps).
  Samples(Call& call, at::IntArrayRef shape, const Counts& counts, const ir::Expr& image,
          std::vector<Neighbour> neighbours);

  // The samples, and their `gradient`, are over (items, channels, points).
  ir::Expr read(const at::Tensor& images) const;
  // Over the images' shape.
  ir::Expr to_images(const ir::Expr& gradient) const;
  // Over (items, points): the gradient of each point's coordinate along `dim`, or without one, of a factor on its
  // weights.
  ir::Expr to_points(const at::Tensor& images, const ir::Expr& gradient, std::optional<size_t> dim) const;

 private:
  ir::Expr table(const ir::Expr& value) const;
  ir::Expr weights(std::optional<size_t> sloping) const;
  Picked pixels(const ir::Expr& images) const;
  ir::Expr terms(const at::Tensor& images, std::optional<size_t> sloping) const;
  ir::Expr at_each_tap(const ir::Expr& samples) const;

  Call& call_;
  at::DimVector shape_;
  Counts counts_;
  int64_t channels_;
  int64_t area_;
  std::vector<Neighbour> neighbours_;
  // Of each tap's pixel in the first channel, or -1.
  ir::Expr offsets_;
};

}  // namespace torchwick::backend
