#include <ATen/ops/gelu_meta.h>
#include <ATen/ops/leaky_relu_meta.h>
#include <ATen/ops/sigmoid_meta.h>
#include <ATen/ops/silu_meta.h>
#include <ATen/ops/softplus_meta.h>
#include <ATen/ops/tanh_meta.h>

#include <numbers>

#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using ir::Expr;
using ir::Op;
using In = const Operands&;

constexpr double kGeluCubic = 0.044715;
constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

// The share of `value` that GELU lets through.
Expr gelu_gate(In x, const Expr& value, std::string_view approximation) {
  TORCH_CHECK(approximation == "none" || approximation == "tanh", "approximate argument must be either none or tanh.");
  if (approximation == "none") return x.number(0.5) * (x.number(1) + unary(Op::Erf, value * x.number(kSqrtHalf)));
  return unary(Op::Sigmoid, x.number(2 * kSqrtTwoOverPi) * (value + x.number(kGeluCubic) * value * value * value));
}

Expr gelu_backward(In x) {
  const Expr value = x[1];
  const Expr square = value * value;
  const Expr gate = gelu_gate(x, value, x.raw(2).toStringView());
  const Expr slope = x.raw(2).toStringView() == "none"
                         ? unary(Op::Exp, x.number(-0.5) * square) * x.number(kSqrtTwoOverPi / 2)
                         : gate * (x.number(1) - gate) * x.number(2 * kSqrtTwoOverPi) *
                               (x.number(1) + x.number(3 * kGeluCubic) * square);
  return x[0] * (gate + value * slope);
}

Expr silu_backward(In x) {
  const Expr gate = unary(Op::Sigmoid, x[1]);
  return x[0] * gate * (x.number(1) + x[1] * (x.number(1) - gate));
}

Expr softplus(In x) {
  const Expr scaled = x[0] * x[1];
  return where(less(x[2], scaled), x[0], unary(Op::Log1p, unary(Op::Exp, scaled)) / x[1]);
}

}  // namespace

void define_activation_ops(Registry& ops) {
  define_pointwise<structured_tanh>(ops, "tanh", [](In x) { return unary(Op::Tanh, x[0]); });
  define_pointwise<structured_sigmoid>(ops, "sigmoid", [](In x) { return unary(Op::Sigmoid, x[0]); });
  define_pointwise<structured_silu>(ops, "silu", [](In x) { return unary(Op::Silu, x[0]); });
  define_pointwise<structured_gelu>(ops, "gelu", [](In x) {
    const Expr value = x[0];
    return value * gelu_gate(x, value, x.raw(1).toStringView());
  });
  define_pointwise<UnaryMeta>(ops, "relu", [](In x) { return maximum(x[0], x.number(0)); });
  define_pointwise<UnaryMeta>(ops, "hardtanh", [](In x) { return minimum(maximum(x[0], x[1]), x[2]); });
  define_pointwise<structured_leaky_relu>(ops, "leaky_relu",
                                          [](In x) { return where(less(x.number(0), x[0]), x[0], x[0] * x[1]); });
  define_pointwise<structured_softplus>(ops, "softplus", softplus);

  define_pointwise<BinaryMeta>(ops, "tanh_backward", [](In x) { return x[0] * (x.number(1) - x[1] * x[1]); });
  define_pointwise<BinaryMeta>(ops, "sigmoid_backward", [](In x) { return x[0] * (x.number(1) - x[1]) * x[1]; });
  define_pointwise<BinaryMeta>(ops, "silu_backward", silu_backward);
  define_pointwise<BinaryMeta>(ops, "gelu_backward", gelu_backward);
  define_pointwise<BinaryMeta>(ops, "threshold_backward",
                               [](In x) { return where(less_equal(x[1], x[2]), x.number(0), x[0]); });
}

}  // namespace torchwick::backend
