#include "torch/ops/gradient_scaling.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "engine/engine.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {

using ir::Expr;
using ir::Op;

// Checkpointing repeats forward passes inside a backward one, with gradients on.
bool is_backward_pass() { return !c10::GradMode::is_enabled() && torch::autograd::get_current_graph_task_id() >= 0; }

bool pays_to_scale(const at::Tensor& gradient) {
  if (!is_backward_pass()) return false;
  const auto& matrices = engine::Engine::of_device(gradient.device().index()).capabilities().matrices;
  const at::ScalarType type = gradient.scalar_type();
  return matrices && !matrices->f32_operands && (type == at::kBFloat16 || (type == at::kFloat && may_round_matmuls()));
}

Expr units_of(Recorder& recorder, const Expr& values, int64_t rows, int64_t length, double largest) {
  const Expr top = ir::int32(0x7f800000);
  const Expr exponents = unary(Op::Bits, widened(values)) & top;
  // An infinity or a NaN stays what it is, and must not crowd out the rest.
  const Expr exponent =
      recorder.reduce(Op::Maximum, where(equal(exponents, top), ir::int32(0), exponents), rows, length);
  // Within these, units and their inverses are normal numbers.
  const Expr bounded = minimum(maximum(exponent, ir::int32(20 << 23)), ir::int32(253 << 23));
  return recorder.stored(unary(Op::FromBits, bounded) * real(1 / largest), rows);
}

ScaledRows scaled_to_f16(Recorder& recorder, const Expr& values, int64_t batch, int64_t rows, int64_t length) {
  const Expr units = units_of(recorder, values, batch * rows, length, kLargestScaled);
  const Expr scaled = cast(widened(values) / reindex(units, {ir::repeating(batch * rows, length, 1)}), ir::DType::F16);
  return {recorder.stored(scaled, batch * rows * length), units};
}

}  // namespace torchwick::backend
