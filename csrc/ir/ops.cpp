#include "ir/ops.h"

#include <algorithm>
#include <iterator>

namespace torchwick::ir {
namespace {

using enum OpInfo::Yields;
constexpr bool kCheap = true;
constexpr bool kCostly = false;

// WGSL promises nothing about NaN, so every formula that must see one tests its bits.
constexpr OpInfo kOps[] = {
    {Op::Cast, "cast", Same, kCheap, ""},
    {Op::Where, "where", Same, kCheap, "select(z, y, x)", "select(z, y, x)", "select(z, y, x)", "select(z, y, x)"},

    {Op::Add, "add", Same, kCheap, "x + y", "x + y", "add64(x, y)", "x || y"},
    {Op::Sub, "sub", Same, kCheap, "x - y", "x - y", "add64(x, neg64(y))"},
    {Op::Mul, "mul", Same, kCheap, "x * y", "x * y", "mul64(x, y)", "x && y"},
    {Op::Div, "div", Same, kCheap, "divide(x, y)"},
    {Op::TruncDiv, "trunc_div", Same, kCostly, "trunc(divide(x, y))", "trunc_div32(x, y)", "trunc_div64(x, y)"},
    {Op::FloorDiv, "floor_div", Same, kCostly, "floor_div(x, y)", "floor_div32(x, y)", "floor_div64(x, y)"},
    {Op::Remainder, "remainder", Same, kCostly, "floor_mod(x, y)", "x - y * floor_div32(x, y)",
     "add64(x, neg64(mul64(y, floor_div64(x, y))))"},
    {Op::Fmod, "fmod", Same, kCostly, "trunc_mod(x, y)", "x - y * trunc_div32(x, y)",
     "add64(x, neg64(mul64(y, trunc_div64(x, y))))"},
    {Op::Pow, "pow", Same, kCostly, "power(x, y)", "i32(power64(widen(x), widen(y)).x)", "power64(x, y)"},
    {Op::Atan2, "atan2", Same, kCostly, "angle(x, y)"},
    {Op::CopySign, "copy_sign", Same, kCheap, "with_sign_of(x, y)"},
    {Op::Maximum, "maximum", Same, kCheap, "select(select(larger(x, y), y, is_nan(y)), x, is_nan(x))", "max(x, y)",
     "select(x, y, less64(x, y))", "x || y"},
    {Op::Minimum, "minimum", Same, kCheap, "select(select(smaller(x, y), y, is_nan(y)), x, is_nan(x))", "min(x, y)",
     "select(y, x, less64(x, y))", "x && y"},

    {Op::Equal, "equal", Bool, kCheap, "ordered(x, y) && order_key(x) == order_key(y)", "x == y", "all(x == y)",
     "x == y"},
    {Op::Less, "less", Bool, kCheap, "ordered(x, y) && order_key(x) < order_key(y)", "x < y", "less64(x, y)",
     "!x && y"},
    {Op::LessEqual, "less_equal", Bool, kCheap, "ordered(x, y) && order_key(x) <= order_key(y)", "x <= y",
     "!less64(y, x)", "!x || y"},
    {Op::IsNan, "is_nan", Bool, kCheap, "is_nan(x)", "false", "false", "false"},

    {Op::And, "and", Same, kCheap, "", "x & y", "x & y", "x && y"},
    {Op::Or, "or", Same, kCheap, "", "x | y", "x | y", "x || y"},
    {Op::Xor, "xor", Same, kCheap, "", "x ^ y", "x ^ y", "x != y"},
    {Op::Not, "not", Same, kCheap, "", "~x", "~x", "!x"},
    {Op::ShiftLeft, "shift_left", Same, kCheap, "", "select(0, x << u32(y), u32(y) < 32u)", "shift_left64(x, y)"},
    {Op::ShiftRight, "shift_right", Same, kCheap, "", "x >> min(u32(y), 31u)", "shift_right64(x, y)"},

    {Op::Neg, "neg", Same, kCheap, "bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u)", "-x", "neg64(x)"},
    {Op::Abs, "abs", Same, kCheap, "abs(x)", "abs(x)", "abs64(x)", "x"},
    {Op::Sign, "sign", Same, kCheap, "select(sign(x), 0.0, is_nan(x))", "sign(x)",
     "widen(select(i32(any(x != vec2u())), -1, negative64(x)))", "x"},
    {Op::Floor, "floor", Same, kCheap, "floor(x)", "x", "x"},
    {Op::Ceil, "ceil", Same, kCheap, "ceil(x)", "x", "x"},
    {Op::Round, "round", Same, kCheap, "round(x)", "x", "x"},
    {Op::Trunc, "trunc", Same, kCheap, "trunc(x)", "x", "x"},

    {Op::Sqrt, "sqrt", Same, kCostly, "select(sqrt(x), not_a_number(), x < 0.0)"},
    {Op::Rsqrt, "rsqrt", Same, kCostly, "select(inverseSqrt(x), not_a_number(), x < 0.0)"},
    {Op::Exp, "exp", Same, kCostly, "exponential(x)"},
    {Op::Expm1, "expm1", Same, kCostly, "exp_minus_one(x)"},
    {Op::Log, "log", Same, kCostly, "logarithm(x)"},
    {Op::Log1p, "log1p", Same, kCostly, "log_one_plus(x)"},
    {Op::Sin, "sin", Same, kCostly, "sine(x)"},
    {Op::Cos, "cos", Same, kCostly, "cosine(x)"},
    {Op::Tanh, "tanh", Same, kCostly, "hyperbolic_tangent(x)"},
    {Op::Erf, "erf", Same, kCostly, "error_function(x)"},
    {Op::Erfc, "erfc", Same, kCostly, "complementary_error(x)"},
    {Op::ErfInv, "erfinv", Same, kCostly, "inverse_error(x)"},
    {Op::LogGamma, "lgamma", Same, kCostly, "log_gamma(x)"},
    {Op::Digamma, "digamma", Same, kCostly, "log_gamma_slope(x)"},
    {Op::Sigmoid, "sigmoid", Same, kCostly, "1.0 / (1.0 + exponential(-x))"},
    {Op::Silu, "silu", Same, kCostly, "x / (1.0 + exponential(-x))"},

    {Op::Bits, "bits", I32, kCheap, "bitcast<i32>(x)"},
    {Op::FromBits, "from_bits", F32, kCheap, "", "bitcast<f32>(x)"},
    // An integer that sorts as x does, with NaN last.
    {Op::OrderKey, "order_key", I32, kCheap, "select(order_key(x), 0x7fffffff, is_nan(x))", "x", "", "i32(x)"},
    // 64 random bits from the seed x and the counter y.
    {Op::Random, "random", I64, kCostly, "", "", "threefry(x, y)"},
    // The i64 index x, where y <= x < z is allowed and negative indices count back from z.
    {Op::InRange, "in_range", Bool, kCheap, "", "index_in_range(x, y, z)"},
    {Op::CheckIndex, "check_index", I32, kCheap, "", "checked_index(x, y, z)"},
    // Yields x, and reports the fault y when x is false.
    {Op::Require, "require", Bool, kCostly, "", "required(x, u32(y))"},
};

static_assert(std::size(kOps) == static_cast<size_t>(Op::Require) + 1);
static_assert(std::is_sorted(std::begin(kOps), std::end(kOps), [](auto& a, auto& b) { return a.op < b.op; }));

}  // namespace

std::string_view OpInfo::formula(DType dtype) const {
  switch (compute_type(dtype)) {
    case DType::F32: return f32;
    case DType::I32: return i32;
    case DType::I64: return i64;
    default: return boolean;
  }
}

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

}  // namespace torchwick::ir
