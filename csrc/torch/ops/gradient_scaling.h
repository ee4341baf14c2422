#pragma once

#include "torch/dispatch/recorder.h"

// Gradients are mostly too small for the f16 operands of tensor cores, and their tiles would be done again in f32. So
// they are divided by powers of two, which rounds nothing, and the products are multiplied by those *units*.
namespace torchwick::backend {

// Whether a backward pass is running, and a matmul with this operand would convert it to f16.
bool pays_to_scale(const at::Tensor& gradient);
bool is_backward_pass();

// For each of `rows` rows, the unit that leaves its largest magnitude in [largest, 2 * largest).
ir::Expr units_of(Recorder& recorder, const ir::Expr& values, int64_t rows, int64_t length, double largest);

// The top of f16's range.
constexpr double kLargestScaled = 0x1p14;

struct ScaledRows {
  ir::Expr halves;
  ir::Expr units;
};

// `values` is over (batch, rows, length).
ScaledRows scaled_to_f16(Recorder& recorder, const ir::Expr& values, int64_t batch, int64_t rows, int64_t length);

}  // namespace torchwick::backend
