#include "kernels/matmul/indexed.h"

namespace torchwick::kernels {

namespace {

int64_t distance_to(int64_t element, const ir::Expr& operand) {
  return position_of(element, operand->index) - position_of(0, operand->index);
}

}  // namespace

bool is_transposed(const ir::Expr& indexed, int64_t depth) {
  return distance_to(1, indexed) > 1 && distance_to(depth, indexed) == 1;
}

IndexedOperand::IndexedOperand(const ir::Expr& operand, int64_t batch, int64_t depth)
    : column_stride(distance_to(depth, operand)), depth_stride(distance_to(1, operand)) {
  const ir::Layout& last = operand->index.back();
  const int64_t span = operand->end_element() - operand->first_element();
  table = ir::load(operand->buffer, operand->dtype, ir::Layout::contiguous(span, last.offset()));

  ir::Term within{.kind = ir::Term::Kind::Position, .dtype = ir::DType::I32, .index = operand->index};
  within.index.back() = ir::Layout(last.axes());
  const ir::Expr& offset = operand->args[0];
  const ir::Layout first_column({{batch, operand->count() / batch}, {depth, 1}});
  place = reindex(where(less(offset, ir::int32(0)), offset, offset + ir::Expr(std::move(within))), {first_column});
}

}  // namespace torchwick::kernels
