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

Expr smooth_ramp(const Expr& value) { return log_add_exp(value, real(0)); }

Expr hard_gate(const Expr& value) { return minimum(maximum(value + real(3), real(0)), real(6)) / real(6); }

Expr elu_backward(In x) {
  const Expr slope = x[1] * x[2];
  const Expr below = x[3] * (x.raw(4).toBool() ? x[5] + slope : slope * unary(Op::Exp, x[5] * x[3]));
  return x[0] * where(less_equal(x[5], real(0)), below, x[2]);
}

Expr mish_backward(In x) {
  const Expr gate = unary(Op::Tanh, smooth_ramp(x[1]));
  return x[0] * (gate + x[1] * unary(Op::Sigmoid, x[1]) * (real(1) - gate * gate));
}

Expr unless_small(const Expr& size, const Expr& limit, const Expr& value) {
  return where(less_equal(unary(Op::Abs, size), limit), real(0), value);
}

Expr softshrink(In x) {
  TORCH_CHECK(x.raw(1).toScalar().toDouble() >= 0, "lambda must be greater or equal to 0, but found ", x.raw(1));
  return unless_small(x[0], x.rounded(1), x[0] - ir::apply(Op::CopySign, {x[1], x[0]}));
}

void define_less_common(Registry& ops) {
  define_for_floats<UnaryMeta>(
      ops, "elu", [](In x) { return x[2] * where(less(real(0), x[0]), x[0], x[1] * unary(Op::Expm1, x[0] * x[3])); });
  define_for_floats<UnaryMeta>(ops, "hardsigmoid", [](In x) { return hard_gate(x[0]); });
  define_for_floats<UnaryMeta>(ops, "hardswish", [](In x) { return x[0] * hard_gate(x[0]); });
  define_for_floats<UnaryMeta>(ops, "hardshrink", [](In x) { return unless_small(x[0], x.rounded(1), x[0]); });
  define_for_floats<UnaryMeta>(ops, "softshrink", softshrink);
  define_for_floats<UnaryMeta>(ops, "mish", [](In x) { return x[0] * unary(Op::Tanh, smooth_ramp(x[0])); });
  define_for_floats<BinaryMeta>(ops, "_prelu_kernel",
                                [](In x) { return where(less(real(0), x[0]), x[0], x[0] * x[1]); });
  define_pointwise<UnaryMeta>(ops, "threshold", [](In x) { return where(less_equal(x[0], x[1]), x[2], x[0]); });
  ops.define("log_sigmoid_forward", [](Call& call, const at::Tensor& self) {
    require_float(self, "log_sigmoid");
    call.write(call.set_output(self.sizes(), self.options()), -smooth_ramp(-widened(call.read(self))));
    call.set_output(1, {0}, {}, self.options());
  });

  ops.define("elu_backward", [](Call& call, const at::Tensor& gradient) {
    require_float(gradient, "elu_backward");
    check<BinaryMeta>(call, gradient, call.argument(5).toTensor());
    const Operands x(call, call.output().scalar_type());
    x.write(elu_backward(x));
  });
  define_for_floats<BinaryMeta>(ops, "hardsigmoid_backward", [](In x) {
    return where(less(unary(Op::Abs, x[1]), real(3)), x[0] / real(6), real(0));
  });
  define_for_floats<BinaryMeta>(ops, "hardswish_backward", [](In x) {
    return where(less_equal(x[1], real(-3)), real(0),
                 where(less(x[1], real(3)), x[0] * (x[1] / real(3) + real(0.5)), x[0]));
  });
  for (const char* name : {"hardshrink_backward", "softshrink_backward"}) {
    define_for_floats<BinaryMeta>(ops, name, [](In x) { return unless_small(x[1], x.rounded(2), x[0]); });
  }
  define_for_floats<BinaryMeta>(ops, "hardtanh_backward", [](In x) {
    return where(less_equal(x[1], x[2]) | less_equal(x[3], x[1]), real(0), x[0]);
  });
  define_for_floats<BinaryMeta>(ops, "leaky_relu_backward", [](In x) {
    TORCH_CHECK(!x.raw(3).toBool() || x.raw(2).toScalar().toDouble() >= 0,
                "an in-place leaky_relu with a negative slope has no backward pass; use the out-of-place one");
    return where(less(real(0), x[1]), x[0], x[0] * x[2]);
  });
  define_for_floats<BinaryMeta>(ops, "softplus_backward", [](In x) {
    return where(less(x[3], x[1] * x[2]), x[0], x[0] * unary(Op::Sigmoid, x[1] * x[2]));
  });
  define_for_floats<BinaryMeta>(ops, "mish_backward", mish_backward);
  define_for_floats<BinaryMeta>(ops, "log_sigmoid_backward", [](In x) { return x[0] * unary(Op::Sigmoid, -x[1]); });
}

}  // namespace

void define_activation_ops(Registry& ops) {
  define_less_common(ops);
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
