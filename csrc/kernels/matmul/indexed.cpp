#include "kernels/matmul/indexed.h"

namespace torchwick::kernels {

IndexedOperand::IndexedOperand(const ir::Expr& operand, int64_t batch, int64_t depth)
    : column_stride(position_of(depth, operand->index) - position_of(0, operand->index)) {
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
