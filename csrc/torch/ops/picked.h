#pragma once

#include "torch/dispatch/registry.h"

namespace torchwick::backend {

// Elements picked by indices that are data. A bad index is reported, reads element 0 and writes nothing.
class Picked {
 public:
  // `origin` has stride 0 along what the indices pick.
  explicit Picked(ir::Expr origin) : origin_(std::move(origin)) {}

  Picked& along(const ir::Expr& index, int64_t size, int64_t stride, bool allow_negative = false);
  // For an i32 coordinate that is known to be in range.
  Picked& at(const ir::Expr& coordinate, int64_t size, int64_t stride);
  // Limits the writes.
  Picked& only_where(const ir::Expr& test);

  ir::Expr elements() const { return moved_from(origin_, offset_); }
  void assign(Call& call, const ir::Expr& value) const { call.store(elements(), value, valid_); }
  // Folds `value` into the elements, in an order that is the same on every run. `shape` is that of the domain, and the
  // indices may vary only where the origin does not.
  void accumulate(Call& call, at::IntArrayRef shape, ir::Op combine, const ir::Expr& value) const;

 private:
  ir::Expr moved_from(const ir::Expr& origin, const ir::Expr& offset) const;

  ir::Expr origin_;
  ir::Expr offset_;
  ir::Expr valid_;
  int64_t step_ = 0;
  int64_t reach_ = 0;
};

// The elements of `tensor`, over `shape`, whose coordinate along `dim` is `index`.
Picked pick(Call& call, const at::Tensor& tensor, int64_t dim, at::IntArrayRef shape, const ir::Expr& index,
            bool allow_negative = false);
// The same, for `accumulate` with an index that varies along every dimension.
Picked pick_each(Call& call, const at::Tensor& tensor, int64_t dim, at::IntArrayRef shape, const ir::Expr& index);

// A vector of indices, laid along `dim` of `shape`.
ir::Expr index_vector(Call& call, const at::Tensor& index, int64_t dim, at::IntArrayRef shape);

at::DimVector with_size(at::IntArrayRef sizes, int64_t dim, int64_t size);

// The domain of a write to `self` at a vector of indices. A scalar may be written many times.
inline at::DimVector written_shape(const at::Tensor& self, int64_t dim, const at::Tensor& index) {
  return self.dim() > 0 ? with_size(self.sizes(), dim, index.numel()) : at::DimVector{index.numel()};
}

inline void copy_to_output(Call& call, const at::Tensor& self) {
  if (call.form() != Form::InPlace) call.write(call.output(), call.read(self));
}

}  // namespace torchwick::backend
