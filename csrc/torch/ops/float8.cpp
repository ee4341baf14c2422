#include "torch/ops/float8.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using ir::DType;
using ir::Expr;
using ir::int32;
using ir::Op;

constexpr int kSignBit = 0x80;
constexpr int kF32Mantissa = 23;
constexpr int kF32Bias = 127;
constexpr int kF32Infinity = 0x7f800000;

struct Float8 {
  at::ScalarType type;
  int mantissa;
  int bias;
  // These are bytes. The last three are what the CPU makes of such numbers, which differs between torch's versions.
  int largest;
  int too_large;
  int infinite;
  int not_a_number;
  bool has_infinity;

  int shift() const { return kF32Mantissa - mantissa; }
  int rebias() const { return (kF32Bias - bias) << kF32Mantissa; }
  double least() const { return std::ldexp(1.0, 1 - bias - mantissa); }
  // Otherwise that byte is the NaN.
  bool has_negative_zero() const { return not_a_number != kSignBit; }
};

template <class Number>
Float8 float8_of(int mantissa, int bias) {
  using Limits = std::numeric_limits<float>;
  return {c10::CppTypeToScalarType<Number>::value,
          mantissa,
          bias,
          std::numeric_limits<Number>::max().x,
          Number(Limits::max()).x,
          Number(Limits::infinity()).x,
          Number(Limits::quiet_NaN()).x,
          std::numeric_limits<Number>::has_infinity};
}

const Float8* find_float8(at::ScalarType type) {
  static const std::array formats = {float8_of<c10::Float8_e4m3fn>(3, 7), float8_of<c10::Float8_e5m2>(2, 15),
                                     float8_of<c10::Float8_e4m3fnuz>(3, 8), float8_of<c10::Float8_e5m2fnuz>(2, 16)};
  const auto found = std::ranges::find(formats, type, &Float8::type);
  return found != formats.end() ? &*found : nullptr;
}

}  // namespace

bool is_float8(at::ScalarType type) { return find_float8(type) != nullptr; }

Expr from_float8(const Expr& byte, at::ScalarType type) {
  const Float8& format = *find_float8(type);
  const Expr size = widened(byte) & int32(kSignBit - 1);
  const Expr normal = unary(Op::FromBits, size * int32(1 << format.shift()) + int32(format.rebias()));
  Expr value = where(less(size, int32(1 << format.mantissa)), cast(size, DType::F32) * real(format.least()), normal);
  const Expr is_nan =
      format.has_negative_zero() ? less(int32(format.largest), size) : equal(widened(byte), int32(kSignBit));
  value = where(is_nan, real(std::numeric_limits<double>::quiet_NaN()), value);
  if (format.has_infinity)
    value = where(equal(size, int32(format.infinite)), real(std::numeric_limits<double>::infinity()), value);
  return where(less(widened(byte), int32(kSignBit)), value, -value);
}

Expr to_float8(const Expr& value, at::ScalarType type) {
  const Float8& format = *find_float8(type);
  const auto shifted = [&](const Expr& bits) { return ir::apply(Op::ShiftRight, {bits, int32(format.shift())}); };
  const Expr bits = unary(Op::Bits, value);
  const Expr size = bits & int32(INT32_MAX);
  // Ties go to the even neighbour.
  const Expr normal =
      shifted(size + int32((1 << (format.shift() - 1)) - 1 - format.rebias()) + (shifted(size) & int32(1)));
  const Expr subnormal = cast(unary(Op::Round, unary(Op::Abs, value) * real(1 / format.least())), DType::I32);
  Expr byte = where(less(int32(format.largest), normal), int32(format.too_large), normal);
  byte = where(less(size, int32(format.rebias() + (1 << kF32Mantissa))), subnormal, byte);
  byte = where(less(size, int32(kF32Infinity)), byte,
               where(equal(size, int32(kF32Infinity)), int32(format.infinite), int32(format.not_a_number)));
  const Expr is_negative = less(bits, int32(0));
  return where(format.has_negative_zero() ? is_negative : is_negative & less(int32(0), byte), byte | int32(kSignBit),
               byte);
}

}  // namespace torchwick::backend
