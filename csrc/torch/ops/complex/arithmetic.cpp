#include <ATen/ExpandUtils.h>
#include <ATen/ops/add_meta.h>
#include <ATen/ops/div_meta.h>
#include <ATen/ops/eq_meta.h>
#include <ATen/ops/mul_meta.h>
#include <ATen/ops/pow_meta.h>
#include <ATen/ops/sub_meta.h>

#include "torch/errors.h"
#include "torch/ops/complex/numbers.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::Expr;
using ir::Op;

void require_complex64(at::ScalarType type) {
  if (type != at::kComplexFloat) fail<Unsupported>("for {} tensors", c10::toString(type));
}

// An op's arguments, by their positions in its schema, broadcast to the output.
struct ComplexOperands {
  Complex operator[](size_t index) const {
    const c10::IValue& value = call.argument(index);
    return value.isTensor() ? read_complex(call, value.toTensor(), call.output().sizes())
                            : complex_of(value.toScalar());
  }

  Call& call;
};

using Z = const ComplexOperands&;
using ComplexFormula = std::function<Complex(Z)>;

template <class Meta>
Registry::Body complex_body(const ComplexFormula& formula) {
  return checked_by<Meta>([formula](Call& call, at::ScalarType common) {
    require_complex64(common);
    write_complex(call, call.output(), formula({call}));
  });
}

// For ops of one argument whose result has the dtype `result`.
Registry::Body real_result(at::ScalarType result, Expr (*formula)(const Complex&)) {
  return Registry::boxed([=](Call& call, const Tensor& self) {
    if (call.form() == Form::InPlace || (call.form() == Form::Out && call.output().scalar_type() != result))
      fail<Unsupported>("for an output of another dtype");
    require_complex64(self.scalar_type());
    call.write(call.set_output(self.sizes(), self.options().dtype(result)),
               formula(read_complex(call, self, self.sizes())));
  });
}

Registry::Body from_two_parts(Complex (*formula)(const Expr&, const Expr&)) {
  return Registry::boxed([=](Call& call, const Tensor& first, const Tensor& second) {
    if (first.scalar_type() != at::kFloat || second.scalar_type() != at::kFloat)
      fail<Unsupported>("for other tensors than Float");
    const at::DimVector shape = at::infer_size_dimvector(first.sizes(), second.sizes());
    write_complex(call, call.set_output(shape, first.options().dtype(at::kComplexFloat)),
                  formula(call.read(first, shape), call.read(second, shape)));
  });
}

Complex either(const Expr& test, const Complex& x, const Complex& y) {
  return {where(test, x.re, y.re), where(test, x.im, y.im)};
}

Expr modulus(const Complex& z) { return hypotenuse(z.re, z.im); }
Expr phase(const Complex& z) { return ir::apply(Op::Atan2, {z.im, z.re}); }
Expr are_equal(const Complex& x, const Complex& y) { return equal(x.re, y.re) & equal(x.im, y.im); }
Expr is_zero(const Complex& z) { return are_equal(z, complex_of(0)); }
Complex exponential_of(const Complex& z) { return turn(z.im) * unary(Op::Exp, z.re); }
Complex logarithm_of(const Complex& z) { return {unary(Op::Log, modulus(z)), phase(z)}; }

// The divisor is scaled first, so that its square neither overflows nor vanishes.
Complex quotient(const Complex& x, const Complex& y) {
  const Expr size = maximum(unary(Op::Abs, y.re), unary(Op::Abs, y.im));
  const Complex scaled = either(equal(size, real(0)), complex_of(1), {y.re / size, y.im / size});
  const Complex product = x * scaled.conjugate();
  const Expr divisor = size * (scaled.re * scaled.re + scaled.im * scaled.im);
  return {product.re / divisor, product.im / divisor};
}

Complex square_root(const Complex& z) {
  const Expr larger = unary(Op::Sqrt, modulus(z) * real(0.5) + unary(Op::Abs, z.re) * real(0.5));
  const Expr smaller = where(equal(larger, real(0)), real(0), unary(Op::Abs, z.im) / (larger + larger));
  const Complex root = either(less(z.re, real(0)), {smaller, larger}, {larger, smaller});
  return {root.re, ir::apply(Op::CopySign, {root.im, z.im})};
}

Complex complex_power(Z z) {
  const Complex at_zero = either(is_zero(z[1]), complex_of(1), complex_of(0));
  const Expr is_defined = less(real(0), z[1].re) | is_zero(z[1]);
  return either(is_zero(z[0]) & is_defined, at_zero, exponential_of(z[1] * logarithm_of(z[0])));
}

Complex complex_power_by_scalar(Z z) {
  const at::Scalar exponent = z.call.argument(1).toScalar();
  if (exponent.equal(2)) return z[0] * z[0];
  return exponent.equal(0.5) ? square_root(z[0]) : complex_power(z);
}

Complex with_alpha(const Complex& value, Z z) { return z.call.argument(2).toScalar().equal(1) ? value : value * z[2]; }

template <class Meta>
void define_equality(Registry& ops, const std::string& overload) {
  ops.define_complex("eq." + overload, complex_body<Meta>([](Z z) { return Complex{are_equal(z[0], z[1]), real(0)}; }));
  ops.define_complex("ne." + overload, complex_body<Meta>([](Z z) {
                       return Complex{~are_equal(z[0], z[1]), real(0)};
                     }));
}

}  // namespace

void define_complex_pointwise_ops(Registry& ops) {
  ops.define_boxed("complex", from_two_parts([](const Expr& re, const Expr& im) { return Complex{re, im}; }));
  ops.define_boxed("polar", from_two_parts([](const Expr& size, const Expr& angle) { return turn(angle) * size; }));
  ops.define("conj_physical.out", [](Call& call, const Tensor& self) {
    check<UnaryMeta>(call, self);
    if (!self.is_complex()) return call.write(call.output(), call.read(self));
    write_complex(call, call.output(), read_complex(call, self, self.sizes()).conjugate());
  });

  ops.define_complex("add.Tensor", complex_body<structured_add_Tensor>([](Z z) { return z[0] + with_alpha(z[1], z); }));
  ops.define_complex("sub.Tensor", complex_body<structured_sub_Tensor>([](Z z) { return z[0] - with_alpha(z[1], z); }));
  ops.define_complex("rsub.Tensor",
                     complex_body<structured_sub_Tensor>([](Z z) { return z[1] - with_alpha(z[0], z); }));
  ops.define_complex("mul.Tensor", complex_body<structured_mul_Tensor>([](Z z) { return z[0] * z[1]; }));
  ops.define_complex("div.Tensor", complex_body<structured_div_Tensor>([](Z z) { return quotient(z[0], z[1]); }));
  ops.define_complex("pow.Tensor_Tensor", complex_body<structured_pow_Tensor_Tensor>(complex_power));
  ops.define_complex("pow.Tensor_Scalar", complex_body<structured_pow_Tensor_Scalar>(complex_power_by_scalar));
  define_equality<structured_eq_Tensor>(ops, "Tensor");
  define_equality<structured_eq_Scalar>(ops, "Scalar");

  const auto define = [&](const char* name, Complex (*formula)(const Complex&)) {
    ops.define_complex(name, complex_body<UnaryFloatMeta>([formula](Z z) { return formula(z[0]); }));
  };
  define("neg", [](const Complex& z) { return Complex{-z.re, -z.im}; });
  define("reciprocal", [](const Complex& z) { return quotient(complex_of(1), z); });
  define("exp", exponential_of);
  define("log", logarithm_of);
  define("sqrt", square_root);
  define("sgn", [](const Complex& z) { return either(is_zero(z), z, {z.re / modulus(z), z.im / modulus(z)}); });
  ops.define_complex("abs", real_result(at::kFloat, modulus));
  ops.define_complex("angle", real_result(at::kFloat, phase));
  ops.define_complex("isnan", real_result(at::kBool, [](const Complex& z) {
                       return unary(Op::IsNan, z.re) | unary(Op::IsNan, z.im);
                     }));
}

}  // namespace torchwick::backend
