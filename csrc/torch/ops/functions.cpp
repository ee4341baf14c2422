#include <torch/headeronly/version.h>

#include <limits>
#include <numbers>

#include "torch/ops/pointwise.h"

// The less common mathematical functions.
namespace torchwick::backend {
namespace {

using ir::Expr;
using ir::Op;
using In = const Operands&;
using std::numbers::ln2;
using std::numbers::pi;

Expr magnitude(const Expr& x) { return unary(Op::Abs, x); }
Expr signed_as(const Expr& size, const Expr& x) { return ir::apply(Op::CopySign, {size, x}); }
Expr is_infinite(const Expr& x) { return equal(magnitude(x), real(std::numeric_limits<double>::infinity())); }
Expr other_leg(const Expr& x) { return unary(Op::Sqrt, (real(1) - x) * (real(1) + x)); }

// Half of e^x, which is finite a little further than e^x is.
Expr half_exp(const Expr& x) {
  const Expr root = unary(Op::Exp, x * real(0.5));
  return real(0.5) * root * root;
}

Expr hyperbolic_sine(In x) {
  const Expr size = magnitude(x[0]);
  const Expr near = (unary(Op::Expm1, size) - unary(Op::Expm1, -size)) * real(0.5);
  return signed_as(where(less(size, real(20)), near, half_exp(size)), x[0]);
}

// asinh and acosh both tend to log(2 x), and squaring would overflow first.
Expr unless_far(const Expr& x, const Expr& near) {
  return where(less(real(4096), x), unary(Op::Log, x) + real(ln2), near);
}

Expr inverse_sinh(In x) {
  const Expr size = magnitude(x[0]);
  const Expr square = size * size;
  return signed_as(unless_far(size, unary(Op::Log1p, size + square / (real(1) + unary(Op::Sqrt, real(1) + square)))),
                   x[0]);
}

Expr inverse_cosh(In x) {
  const Expr excess = x[0] - real(1);
  return unless_far(x[0], unary(Op::Log1p, excess + unary(Op::Sqrt, excess) * unary(Op::Sqrt, excess + real(2))));
}

Formula skipping_nan(Op op) {
  return [op](In x) {
    return where(unary(Op::IsNan, x[0]), x[1], where(unary(Op::IsNan, x[1]), x[0], ir::apply(op, {x[0], x[1]})));
  };
}

Formula times_logarithm(Op log) {
  return
      [log](In x) { return where(equal(x[0], real(0)) & ~unary(Op::IsNan, x[1]), real(0), x[0] * unary(log, x[1])); };
}

Expr logit(In x) {
  const bool clamps = !x.raw(1).isNone() && x.raw(1).toDouble() >= 0;
  const Expr p = clamps ? where(less(x[0], x[1]), x[1], minimum(x[0], real(1) - x[1])) : x[0];
  return unary(Op::Log, p / (real(1) - p));
}

Expr round_to_decimals(In x) {
  const int64_t decimals = x.raw(1).toInt();
  const Expr unit = real(std::pow(10.0, std::abs(decimals)));
  return decimals < 0 ? unary(Op::Round, x[0] / unit) * unit : unary(Op::Round, x[0] * unit) / unit;
}

void replace_non_finite(Call& call, const at::Tensor& self) {
  const Operands x(call, self.scalar_type());
  check<UnaryMeta>(call, self);
  if (!x.is_float()) return x.write(x[0]);
  double largest = std::numeric_limits<float>::max();
  if (self.scalar_type() == at::kHalf) largest = std::numeric_limits<at::Half>::max();
  if (self.scalar_type() == at::kBFloat16) largest = std::numeric_limits<at::BFloat16>::max();
  const auto given = [&](size_t index, double otherwise) { return x.raw(index).isNone() ? real(otherwise) : x[index]; };
  const Expr bounded =
      where(is_infinite(x[0]), where(less(x[0], real(0)), given(3, -largest), given(2, largest)), x[0]);
  x.write(where(unary(Op::IsNan, x[0]), given(1, 0), bounded));
}

}  // namespace

Expr log_add_exp(const Expr& x, const Expr& y) {
  const Expr gap = where(equal(x, y), real(0), magnitude(x - y));
  return maximum(x, y) + unary(Op::Log1p, unary(Op::Exp, -gap));
}

Expr hypotenuse(const Expr& x, const Expr& y) {
  const Expr a = magnitude(x);
  const Expr b = magnitude(y);
  const Expr longer = maximum(a, b);
  const Expr ratio = where(equal(longer, real(0)), real(0), minimum(a, b) / longer);
  return where(is_infinite(a), a, where(is_infinite(b), b, longer * unary(Op::Sqrt, real(1) + ratio * ratio)));
}

void define_function_ops(Registry& ops) {
  const auto define = [&](const char* name, const Formula& formula) {
    define_pointwise<UnaryFloatMeta>(ops, name, formula);
  };
  define("asin", [](In x) { return ir::apply(Op::Atan2, {x[0], other_leg(x[0])}); });
  define("acos", [](In x) { return ir::apply(Op::Atan2, {other_leg(x[0]), x[0]}); });
  define("sinh", hyperbolic_sine);
  define("cosh", [](In x) { return half_exp(x[0]) + half_exp(-x[0]); });
  define("asinh", inverse_sinh);
  define("acosh", inverse_cosh);
  define("atanh", [](In x) { return (unary(Op::Log1p, x[0]) - unary(Op::Log1p, -x[0])) * real(0.5); });
  define("exp2", [](In x) { return ir::apply(Op::Pow, {real(2), x[0]}); });
  define("erfc", [](In x) { return unary(Op::Erfc, x[0]); });
  define("erfinv", [](In x) { return unary(Op::ErfInv, x[0]); });
  define("lgamma", [](In x) { return unary(Op::LogGamma, x[0]); });
  define("digamma", [](In x) { return unary(Op::Digamma, x[0]); });
  define("logit", logit);
  define("sinc", [](In x) {
    return where(equal(x[0], real(0)), real(1), unary(Op::Sin, x[0] * real(pi)) / (x[0] * real(pi)));
  });
  define("angle", [](In x) {
    // From 2.16 on, torch gives -0 the angle of a negative number.
    const Expr sign = TORCH_VERSION_MINOR >= 16 ? ir::apply(Op::CopySign, {real(1), x[0]}) : x[0];
    return where(unary(Op::IsNan, x[0]), x[0], where(less(sign, real(0)), real(pi), real(0)));
  });
  define_for_floats<UnaryMeta>(ops, "frac", [](In x) { return x[0] - unary(Op::Trunc, x[0]); });
  define_for_floats<UnaryMeta>(ops, "round.decimals", round_to_decimals);
  ops.define("nan_to_num.out", &replace_non_finite);

  define_pointwise<BinaryFloatMeta>(ops, "copysign.Tensor", [](In x) { return signed_as(x[0], x[1]); });
  define_pointwise<BinaryFloatMeta>(ops, "xlogy.Tensor", times_logarithm(Op::Log));
  define_pointwise<BinaryFloatMeta>(ops, "special_xlog1py", times_logarithm(Op::Log1p));
  define_pointwise<BinaryMeta>(ops, "fmax", skipping_nan(Op::Maximum));
  define_pointwise<BinaryMeta>(ops, "fmin", skipping_nan(Op::Minimum));
  define_pointwise<BinaryMeta>(ops, "heaviside", [](In x) {
    TORCH_CHECK(x.raw(0).toTensor().dtype() == x.raw(1).toTensor().dtype(), "heaviside takes tensors of one dtype");
    return where(equal(x[0], x.number(0)), x[1], where(less(x.number(0), x[0]), x.number(1), x.number(0)));
  });
  define_for_floats<BinaryMeta>(ops, "hypot", [](In x) { return hypotenuse(x[0], x[1]); });
  define_for_floats<BinaryMeta>(ops, "logaddexp", [](In x) { return log_add_exp(x[0], x[1]); });
  define_for_floats<BinaryMeta>(ops, "logaddexp2",
                                [](In x) { return log_add_exp(x[0] * real(ln2), x[1] * real(ln2)) / real(ln2); });
}

}  // namespace torchwick::backend
