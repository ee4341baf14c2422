#pragma once

#include <c10/core/ScalarType.h>

#include "ir/expr.h"

// The 8-bit floats are only stored and converted, as on the CPU.
namespace torchwick::backend {

bool is_float8(at::ScalarType type);

// Between f32 and the byte that stands for it, as an integer.
ir::Expr from_float8(const ir::Expr& byte, at::ScalarType type);
ir::Expr to_float8(const ir::Expr& value, at::ScalarType type);

}  // namespace torchwick::backend
