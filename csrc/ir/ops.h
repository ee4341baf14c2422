#pragma once

#include <cstdint>
#include <string_view>

#include "ir/dtype.h"

namespace torchwick::ir {

// clang-format off
enum class Op : uint8_t {
  Cast, Where,
  Add, Sub, Mul, Div, TruncDiv, FloorDiv, Remainder, Fmod, Pow, Atan2, CopySign, Maximum, Minimum,
  Equal, Less, LessEqual, IsNan,
  And, Or, Xor, Not, ShiftLeft, ShiftRight,
  Neg, Abs, Sign, Floor, Ceil, Round, Trunc,
  Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf, Erfc, ErfInv, LogGamma, Digamma, Sigmoid, Silu,
  Bits, FromBits, OrderKey, Random, InRange, CheckIndex, Require,
};
// clang-format on

// A pointwise op. Its formulas are WGSL in x, y and z, one for each compute type of its last argument; they may call
// the functions in kernels/codegen/lib. An empty formula means that the op has no meaning for the type.
struct OpInfo {
  enum class Yields : uint8_t { Same, Bool, I32, I64, F32 };

  Op op;
  std::string_view name;
  Yields yields;
  // Cheap ops may be computed again in each reader rather than stored.
  bool cheap;
  std::string_view f32;
  std::string_view i32 = {};
  std::string_view i64 = {};
  std::string_view boolean = {};

  std::string_view formula(DType dtype) const;
};

const OpInfo& info(Op op);

// What a kernel found wrong with its data. The numbers are shared with kernels/codegen/lib/faults.wgsl.
enum class Fault : uint8_t { None, IndexOutOfRange, DivisionByZero, BadProbabilities, FailedAssertion };

}  // namespace torchwick::ir
