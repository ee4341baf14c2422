#pragma once

#include <ATen/WrapDimUtilsMulti.h>

#include "torch/dispatch/registry.h"

namespace torchwick::backend {

// Sees tensors of one shape as rows: the chosen dimensions make up a row, and the others count the rows.
class Rows {
 public:
  // No dimensions means all of them.
  Rows(Call& call, at::IntArrayRef shape, at::OptionalIntArrayRef dims) : call_(call), shape_(shape) {
    const bool all = !dims || dims->empty();
    chosen_ = at::dim_list_to_bitset(all ? at::OptionalIntArrayRef() : dims, shape.size());
    for (size_t d = 0; d < shape.size(); ++d) (chosen_[d] ? length_ : count_) *= shape[d];
  }

  int64_t count() const { return count_; }
  int64_t length() const { return length_; }

  at::DimVector reduced_shape(bool keep_dims) const {
    at::DimVector shape;
    for (size_t d = 0; d < shape_.size(); ++d) {
      if (!chosen_[d] || keep_dims) shape.push_back(chosen_[d] ? 1 : shape_[d]);
    }
    return shape;
  }

  // The tensor may have another length along the chosen dimensions.
  ir::Expr read(const at::Tensor& tensor) const {
    at::DimVector sizes;
    at::DimVector strides;
    for (const bool in_row : {false, true}) {
      for (int64_t d = 0; d < tensor.dim(); ++d) {
        if (chosen_[d] != in_row) continue;
        sizes.push_back(tensor.sizes()[d]);
        strides.push_back(tensor.strides()[d]);
      }
    }
    return call_.view(tensor, sizes, strides);
  }

  ir::Expr reduce(ir::Op combine, const ir::Expr& value) const { return call_.reduce(combine, value, count_, length_); }
  ir::Expr mean(const ir::Expr& value) const {
    return reduce(ir::Op::Add, value) / ir::constant(static_cast<float>(length_));
  }
  // The running values of `reduce`.
  ir::Expr scan(ir::Op combine, const ir::Expr& value) const;
  // One value a row, seen at each of the row's elements.
  ir::Expr spread(const ir::Expr& per_row) const {
    return is_empty() ? per_row : reindex(per_row, {ir::repeating(count_, length_, 1)});
  }
  // One value a column, seen in each row.
  ir::Expr tile(const ir::Expr& per_column) const {
    return is_empty() ? per_column : reindex(per_column, {ir::repeating(1, count_, length_)});
  }
  ir::Expr column() const { return coordinate({count_, length_}, 1); }

 private:
  bool is_empty() const { return count_ == 0 || length_ == 0; }

  Call& call_;
  at::DimVector shape_;
  std::bitset<at::dim_bitset_size> chosen_;
  int64_t count_ = 1;
  int64_t length_ = 1;
};

// In each row of the temporary `table`, the elements at `places`, which has `count` for each row.
inline ir::Expr at_places(const ir::Expr& table, int64_t rows, const ir::Expr& places, int64_t count) {
  const int64_t length = table->count() / rows;
  return offset_by(reindex(table, {ir::Layout({{rows, length}, {count, 0}})}), places, 1, length - 1);
}

// For each place in the stably sorted rows, the column that it came from.
ir::Expr sorted_columns(Call& call, const Rows& rows, const ir::Expr& value, bool descending);

// An i64 that orders as the values do, with NaN largest and earlier columns ahead of later. The values are not i64.
inline ir::Expr ranking_key(const Rows& rows, const ir::Expr& value, bool largest_first) {
  const ir::Expr order = ir::apply(ir::Op::OrderKey, {value});
  const ir::Expr high = cast(largest_first ? order : ~order, ir::DType::I64);
  return ir::apply(ir::Op::ShiftLeft, {high, ir::constant(32, ir::DType::I64)}) |
         cast(ir::int32(INT32_MAX) - rows.column(), ir::DType::I64);
}

inline ir::Expr column_of_key(const ir::Expr& key) { return ir::int32(INT32_MAX) - cast(key, ir::DType::I32); }

// The column of each row's first `extreme`, given that value. NaN counts as the extreme, as it does on the CPU.
inline ir::Expr find_column(const Rows& rows, const ir::Expr& value, const ir::Expr& extreme) {
  const ir::Expr found = equal(widened(value), rows.spread(extreme)) | ir::apply(ir::Op::IsNan, {value});
  return rows.reduce(ir::Op::Minimum, where(found, rows.column(), ir::int32(rows.length())));
}

}  // namespace torchwick::backend
