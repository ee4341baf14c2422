#include "torch/ops/pointwise.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/add_meta.h>
#include <ATen/ops/addcdiv_meta.h>
#include <ATen/ops/addcmul_meta.h>
#include <ATen/ops/atan2_meta.h>
#include <ATen/ops/atan_meta.h>
#include <ATen/ops/bitwise_not_meta.h>
#include <ATen/ops/ceil_meta.h>
#include <ATen/ops/clamp_max_meta.h>
#include <ATen/ops/clamp_meta.h>
#include <ATen/ops/clamp_min_meta.h>
#include <ATen/ops/cos_meta.h>
#include <ATen/ops/div_meta.h>
#include <ATen/ops/eq_meta.h>
#include <ATen/ops/erf_meta.h>
#include <ATen/ops/exp_meta.h>
#include <ATen/ops/expm1_meta.h>
#include <ATen/ops/floor_meta.h>
#include <ATen/ops/fmod_meta.h>
#include <ATen/ops/ge_meta.h>
#include <ATen/ops/gt_meta.h>
#include <ATen/ops/le_meta.h>
#include <ATen/ops/lerp_meta.h>
#include <ATen/ops/log10_meta.h>
#include <ATen/ops/log1p_meta.h>
#include <ATen/ops/log2_meta.h>
#include <ATen/ops/log_meta.h>
#include <ATen/ops/lt_meta.h>
#include <ATen/ops/maximum_meta.h>
#include <ATen/ops/minimum_meta.h>
#include <ATen/ops/mul_meta.h>
#include <ATen/ops/ne_meta.h>
#include <ATen/ops/neg_meta.h>
#include <ATen/ops/pow_meta.h>
#include <ATen/ops/reciprocal_meta.h>
#include <ATen/ops/remainder_meta.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/round_meta.h>
#include <ATen/ops/rsqrt_meta.h>
#include <ATen/ops/sgn_meta.h>
#include <ATen/ops/sign_meta.h>
#include <ATen/ops/sin_meta.h>
#include <ATen/ops/sqrt_meta.h>
#include <ATen/ops/sub_meta.h>
#include <ATen/ops/tan_meta.h>
#include <ATen/ops/trunc_meta.h>

#include <limits>
#include <numbers>

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::Expr;
using ir::Op;
using In = const Operands&;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct UnaryTestMeta : at::TensorIteratorBase {
  void meta(const Tensor& self) {
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false);
    if (!maybe_get_output().defined()) config.declare_static_dtype(at::kBool);
    build(config.promote_inputs_to_common_dtype(true).add_output(maybe_get_output()).add_const_input(self));
  }
};

Formula of(Op op) {
  return [op](In x) { return unary(op, x[0]); };
}

Formula of_two(Op op) {
  return [op](In x) { return ir::apply(op, {x[0], x[1]}); };
}

Expr times_alpha(const Expr& value, In x, size_t alpha) {
  return x.raw(alpha).toScalar().equal(1) ? value : value * x[alpha];
}

Expr divide(In x) {
  if (x.raw(2).isNone()) return x[0] / x[1];
  return ir::apply(x.raw(2).toStringView() == "floor" ? Op::FloorDiv : Op::TruncDiv, {x[0], x[1]});
}

// Norms square through pow, and a product is both exact and cheap enough to fuse anywhere.
Expr power_by_scalar(In x) {
  const at::Scalar exponent = x.raw(1).toScalar();
  const Expr base = x[0];
  if (exponent.equal(2)) return base * base;
  if (exponent.equal(3)) return base * base * base;
  if (exponent.equal(0.5)) return unary(Op::Sqrt, base);
  if (exponent.equal(-0.5)) return unary(Op::Rsqrt, base);
  return ir::apply(Op::Pow, {base, x[1]});
}

Expr clamp(In x) {
  const Expr raised = x.raw(1).isNone() ? x[0] : maximum(x[0], x[1]);
  return x.raw(2).isNone() ? raised : minimum(raised, x[2]);
}

Expr lerp(In x) {
  const Expr gap = x[1] - x[0];
  return where(less(unary(Op::Abs, x[2]), x.number(0.5)), x[0] + x[2] * gap, x[1] - gap * (x.number(1) - x[2]));
}

Formula is_infinity(double infinity) {
  return [infinity](In x) { return x.is_float() ? equal(x[0], x.number(infinity)) : ir::constant(0, ir::DType::Bool); };
}

template <class WithTensor, class WithScalar>
void define_comparison(Registry& ops, const std::string& name, Expr (*compare)(const Expr&, const Expr&)) {
  const Formula formula = [compare](In x) { return compare(x.rounded(0), x.rounded(1)); };
  define_pointwise<WithTensor>(ops, name + ".Tensor", formula);
  define_pointwise<WithScalar>(ops, name + ".Scalar", formula);
}

void select_where(Call& call, const Tensor& condition, const Tensor& self, const Tensor& other) {
  TORCH_CHECK(condition.scalar_type() == at::kBool || condition.scalar_type() == at::kByte,
              "where expected condition to be a boolean tensor, but got a tensor with dtype ", condition.scalar_type());
  const at::ScalarType dtype = at::result_type(self, other);
  const Tensor& placed = on_webgpu(condition) ? condition : (on_webgpu(self) ? self : other);
  call.set_output(at::infer_size_dimvector(condition.sizes(), at::infer_size_dimvector(self.sizes(), other.sizes())),
                  placed.options().dtype(dtype));
  const Operands x(call, dtype);
  x.write(ir::where(x.truth(0), x[1], x[2]));
}

void masked_fill(Call& call, const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_fill_ only supports boolean masks, but got mask with dtype ",
              mask.scalar_type());
  const c10::IValue& value = call.argument(2);
  TORCH_CHECK(!value.isTensor() || value.toTensor().dim() == 0,
              "masked_fill_ only supports a 0-dimensional value tensor");
  call.set_output(at::infer_size_dimvector(self.sizes(), mask.sizes()), self.options());
  const Operands x(call, self.scalar_type());
  x.write(ir::where(x.truth(1), x[2], x[0]));
}

void define_arithmetic(Registry& ops) {
  define_pointwise<structured_add_Tensor>(ops, "add.Tensor", [](In x) { return x[0] + times_alpha(x[1], x, 2); });
  define_pointwise<structured_sub_Tensor>(ops, "sub.Tensor", [](In x) { return x[0] - times_alpha(x[1], x, 2); });
  define_pointwise<structured_sub_Tensor>(ops, "rsub.Tensor", [](In x) { return x[1] - times_alpha(x[0], x, 2); });
  define_pointwise<structured_mul_Tensor>(ops, "mul.Tensor", of_two(Op::Mul));
  define_pointwise<structured_div_Tensor>(ops, "div.Tensor", of_two(Op::Div));
  define_pointwise<structured_div_Tensor_mode>(ops, "div.Tensor_mode", divide);
  define_pointwise<BinaryMeta>(ops, "floor_divide", of_two(Op::FloorDiv));
  define_pointwise<structured_remainder_Tensor>(ops, "remainder.Tensor", of_two(Op::Remainder));
  ops.define("remainder.Scalar_Tensor", [](Call& call, const at::Scalar& self, const Tensor& other) {
    call.set_output(other.sizes(), other.options().dtype(at::result_type(self, other)));
    const Operands x(call, call.output().scalar_type());
    x.write(ir::apply(Op::Remainder, {x.rounded(0), x[1]}));
  });
  define_pointwise<structured_fmod_Tensor>(ops, "fmod.Tensor", of_two(Op::Fmod));
  define_pointwise<structured_pow_Tensor_Tensor>(ops, "pow.Tensor_Tensor", of_two(Op::Pow));
  define_pointwise<structured_pow_Tensor_Scalar>(ops, "pow.Tensor_Scalar", power_by_scalar);
  ops.define("pow.Scalar", [](Call& call, const at::Scalar& base, const Tensor& exponent) {
    check<structured_pow_Scalar>(call, base, exponent);
    const Operands x(call, call.output().scalar_type());
    x.write(ir::apply(Op::Pow, {x[0], x[1]}));
  });
  define_pointwise<structured_atan2>(ops, "atan2", of_two(Op::Atan2));
  define_pointwise<structured_maximum>(ops, "maximum", of_two(Op::Maximum));
  define_pointwise<structured_minimum>(ops, "minimum", of_two(Op::Minimum));
  define_pointwise<structured_clamp>(ops, "clamp", clamp);
  define_pointwise<structured_clamp_Tensor>(ops, "clamp.Tensor", clamp);
  define_pointwise<structured_clamp_min>(ops, "clamp_min", of_two(Op::Maximum));
  define_pointwise<structured_clamp_max>(ops, "clamp_max", of_two(Op::Minimum));
  define_pointwise<structured_clamp_min_Tensor>(ops, "clamp_min.Tensor", of_two(Op::Maximum));
  define_pointwise<structured_clamp_max_Tensor>(ops, "clamp_max.Tensor", of_two(Op::Minimum));
  define_pointwise<structured_addcmul>(ops, "addcmul", [](In x) { return x[0] + times_alpha(x[1], x, 3) * x[2]; });
  define_pointwise<structured_addcdiv>(ops, "addcdiv", [](In x) { return x[0] + times_alpha(x[1], x, 3) / x[2]; });
  define_pointwise<structured_lerp_Scalar>(ops, "lerp.Scalar", lerp);
  define_pointwise<structured_lerp_Tensor>(ops, "lerp.Tensor", lerp);
}

void define_functions(Registry& ops) {
  define_pointwise<structured_neg>(ops, "neg", of(Op::Neg));
  ops.define("abs", [](Call& call, const Tensor& self) {
    const Operands x(call, self.scalar_type());
    check<UnaryMeta>(call, self);
    x.write(unary(Op::Abs, x[0]));
  });
  define_pointwise<structured_sign>(ops, "sign", of(Op::Sign));
  define_pointwise<structured_sgn>(ops, "sgn", of(Op::Sign));
  define_pointwise<structured_floor>(ops, "floor", of(Op::Floor));
  define_pointwise<structured_ceil>(ops, "ceil", of(Op::Ceil));
  define_pointwise<structured_round>(ops, "round", of(Op::Round));
  define_pointwise<structured_trunc>(ops, "trunc", of(Op::Trunc));
  define_pointwise<structured_reciprocal>(ops, "reciprocal", [](In x) { return x.number(1) / x[0]; });
  define_pointwise<structured_sqrt>(ops, "sqrt", of(Op::Sqrt));
  define_pointwise<structured_rsqrt>(ops, "rsqrt", of(Op::Rsqrt));
  define_pointwise<structured_exp>(ops, "exp", of(Op::Exp));
  define_pointwise<structured_expm1>(ops, "expm1", of(Op::Expm1));
  define_pointwise<structured_log>(ops, "log", of(Op::Log));
  define_pointwise<structured_log1p>(ops, "log1p", of(Op::Log1p));
  define_pointwise<structured_log2>(ops, "log2",
                                    [](In x) { return unary(Op::Log, x[0]) / x.number(std::numbers::ln2); });
  define_pointwise<structured_log10>(ops, "log10",
                                     [](In x) { return unary(Op::Log, x[0]) / x.number(std::numbers::ln10); });
  define_pointwise<structured_sin>(ops, "sin", of(Op::Sin));
  define_pointwise<structured_cos>(ops, "cos", of(Op::Cos));
  define_pointwise<structured_tan>(ops, "tan", [](In x) { return unary(Op::Sin, x[0]) / unary(Op::Cos, x[0]); });
  define_pointwise<structured_atan>(ops, "atan", [](In x) { return ir::apply(Op::Atan2, {x[0], x.number(1)}); });
  define_pointwise<structured_erf>(ops, "erf", of(Op::Erf));
}

void define_logic(Registry& ops) {
  using X = const Expr&;
  define_comparison<structured_eq_Tensor, structured_eq_Scalar>(ops, "eq", [](X a, X b) { return equal(a, b); });
  define_comparison<structured_ne_Tensor, structured_ne_Scalar>(ops, "ne", [](X a, X b) { return ~equal(a, b); });
  define_comparison<structured_lt_Tensor, structured_lt_Scalar>(ops, "lt", [](X a, X b) { return less(a, b); });
  define_comparison<structured_le_Tensor, structured_le_Scalar>(ops, "le", [](X a, X b) { return less_equal(a, b); });
  define_comparison<structured_gt_Tensor, structured_gt_Scalar>(ops, "gt", [](X a, X b) { return less(b, a); });
  define_comparison<structured_ge_Tensor, structured_ge_Scalar>(ops, "ge", [](X a, X b) { return less_equal(b, a); });
  define_pointwise<UnaryTestMeta>(ops, "isnan", of(Op::IsNan));
  define_pointwise<UnaryTestMeta>(ops, "isposinf", is_infinity(kInfinity));
  define_pointwise<UnaryTestMeta>(ops, "isneginf", is_infinity(-kInfinity));

  define_pointwise<UnaryTestMeta>(ops, "logical_not", [](In x) { return ~x.truth(0); });
  define_pointwise<structured_eq_Tensor>(ops, "logical_and", [](In x) { return x.truth(0) & x.truth(1); });
  define_pointwise<structured_eq_Tensor>(ops, "logical_or", [](In x) { return x.truth(0) | x.truth(1); });
  define_pointwise<structured_eq_Tensor>(ops, "logical_xor", [](In x) { return ~equal(x.truth(0), x.truth(1)); });
  define_pointwise<structured_bitwise_not>(ops, "bitwise_not", of(Op::Not));
  define_pointwise<BinaryMeta>(ops, "bitwise_and.Tensor", of_two(Op::And));
  define_pointwise<BinaryMeta>(ops, "bitwise_or.Tensor", of_two(Op::Or));
  define_pointwise<BinaryMeta>(ops, "bitwise_xor.Tensor", of_two(Op::Xor));
  define_pointwise<BinaryMeta>(ops, "bitwise_left_shift.Tensor", of_two(Op::ShiftLeft));
  define_pointwise<BinaryMeta>(ops, "bitwise_right_shift.Tensor", of_two(Op::ShiftRight));
  for (const auto& [name, op] : {std::pair("lshift", Op::ShiftLeft), std::pair("rshift", Op::ShiftRight)}) {
    for (const char* in_place : {"", "i"}) {
      define_pointwise<BinaryMeta>(ops, fmt::format("__{}{}__.Tensor", in_place, name), of_two(op));
      define_pointwise<UnaryMeta>(ops, fmt::format("__{}{}__.Scalar", in_place, name), of_two(op));
    }
  }
  define_pointwise<UnaryTestMeta>(ops, "signbit", [](In x) {
    return less(x.is_float() ? ir::apply(Op::CopySign, {real(1), x[0]}) : x[0], x.number(0));
  });

  ops.define("where.self", &select_where);
  ops.define("masked_fill.Scalar", &masked_fill);
  ops.define("masked_fill.Tensor", &masked_fill);
}

}  // namespace

Expr Operands::get(size_t index, ir::DType scalar_type) const {
  const c10::IValue& value = raw(index);
  const bool on_host = !value.isTensor() || (value.toTensor().is_cpu() && value.toTensor().dim() == 0);
  if (on_host)
    return widened(
        scalar(value.isTensor() ? value.toTensor().item() : value.toScalar(), is_float() ? scalar_type : common_));
  return widened(cast(call_.read(value.toTensor(), shape()), common_));
}

Expr Operands::truth(size_t index) const { return cast(call_.read(raw(index).toTensor(), shape()), ir::DType::Bool); }

void Operands::write(const Expr& value) const {
  call_.write(call_.output(), value->dtype == ir::DType::Bool ? value : cast(value, common_));
}

void define_pointwise_ops(Registry& ops) {
  define_arithmetic(ops);
  define_functions(ops);
  define_logic(ops);
}

}  // namespace torchwick::backend
