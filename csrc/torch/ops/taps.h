#pragma once

#include "torch/dispatch/registry.h"

namespace torchwick::backend {

// What each output along one dimension is made of. Padding, pooling and interpolation differ only in these.
struct Taps {
  Taps(int64_t outputs, int64_t count) : outputs(outputs), count(count) {}

  // The expressions are over (outputs, count).
  ir::Expr output() const { return coordinate({outputs, count}, 0); }
  ir::Expr tap() const { return coordinate({outputs, count}, 1); }
  // Sees `table` along two dimensions of `shape`.
  ir::Expr laid(const ir::Expr& table, at::IntArrayRef shape, size_t output_dim, size_t tap_dim) const;

  int64_t outputs;
  int64_t count;
  // The input's i32 coordinate, or a negative number for none.
  ir::Expr source;
  // Without weights, there is one tap, and it is copied.
  ir::Expr weight;
};

// Keys's cubic convolution kernel.
ir::Expr cubic_weight(const ir::Expr& distance, double a);

// The input has `dims` dimensions to work on, after the channels and perhaps a batch. Only a batch may be empty.
void check_spatial(at::IntArrayRef shape, size_t dims, std::string_view op);

// The taps are for the last dimensions.
at::DimVector tapped_shape(at::IntArrayRef shape, std::span<const Taps> taps);

// Both set the call's output.
void resample(Call& call, const at::Tensor& input, std::span<const Taps> taps);
void resample_backward(Call& call, const at::Tensor& gradient, at::IntArrayRef input_shape, std::span<const Taps> taps);

}  // namespace torchwick::backend
