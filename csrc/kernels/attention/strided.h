#pragma once

#include "kernels/codegen/hooks.h"

namespace torchwick::kernels {

// An operand whose domain is (lines, steps, inner), in a form that spares a kernel's loop the divisions of a layout.
// Its element (line, step, i) is that of `flat` at starts[line] + step * stride + i.
struct Strided {
  ir::Expr flat;
  ir::Expr starts;
  int64_t stride;
};

// `packet` divides `inner`. Where memory has no such form, `flat` is the operand itself.
Strided as_strided(const ir::Expr& operand, int64_t lines, int64_t steps, int64_t inner, int packet);

// The hooks `mask` and `mask_start`, and the parameter `mask_stride`.
void add_strided_mask(Hooks& hooks, const ir::Node& attention);

}  // namespace torchwick::kernels
