#pragma once

#include <functional>
#include <string>

#include "torch/dispatch/registry.h"

namespace torchwick::backend {

// An op's arguments, by their positions in its schema, broadcast to the output and in the type that it computes in.
class Operands {
 public:
  Operands(Call& call, at::ScalarType common) : call_(call), common_(dtype_of(common)) {}
  // For an op that folds its result, whose output has another shape.
  Operands(Call& call, at::ScalarType common, at::IntArrayRef shape) : Operands(call, common) { shape_ = shape; }

  ir::Expr operator[](size_t index) const { return get(index, compute_type(common_)); }
  // Comparisons see scalars as the tensor's dtype would hold them; arithmetic keeps their precision.
  ir::Expr rounded(size_t index) const { return get(index, common_); }
  ir::Expr truth(size_t index) const;
  ir::Expr number(double value) const { return scalar(value, compute_type(common_)); }
  const c10::IValue& raw(size_t index) const { return call_.argument(index); }
  bool is_float() const { return ir::is_float(common_); }

  void write(const ir::Expr& value) const;

 private:
  ir::Expr get(size_t index, ir::DType scalar_type) const;
  at::IntArrayRef shape() const { return shape_ ? *shape_ : call_.output().sizes(); }

  Call& call_;
  ir::DType common_;
  std::optional<at::IntArrayRef> shape_;
};

using Formula = std::function<ir::Expr(const Operands&)>;

// A body that has `Meta` check the arguments and make the output. `write` then gets the call and the common dtype.
template <class Meta, class Write>
Registry::Body checked_by(Write write) {
  return [&]<class... Parameters>(void (Meta::* /*signature*/)(Parameters...)) {
    return Registry::Body([write](Call& call) {
      Checked<Meta> checked(call);
      // The iterator borrows its operands, so they must outlive its last use.
      apply_arguments<Parameters...>(call, [&](const auto&... arguments) {
        checked.meta(arguments...);
        write(call, checked.common_dtype());
      });
    });
  }(&Meta::meta);
}

template <class Meta>
void define_pointwise(Registry& ops, const std::string& name, const Formula& formula) {
  ops.define_boxed(name, checked_by<Meta>([formula](Call& call, at::ScalarType common) {
                     const Operands operands(call, common);
                     operands.write(formula(operands));
                   }));
}

// For the ops that PyTorch has not given a meta function.
struct UnaryMeta : at::TensorIteratorBase {
  void meta(const at::Tensor& self) { build_borrowing_unary_op(maybe_get_output(), self); }
};

struct BinaryMeta : at::TensorIteratorBase {
  void meta(const at::Tensor& self, const at::Tensor& other) {
    build_borrowing_binary_op(maybe_get_output(), self, other);
  }
};

// These two compute integers as floats.
struct UnaryFloatMeta : at::TensorIteratorBase {
  void meta(const at::Tensor& self) { build_borrowing_unary_float_op(maybe_get_output(), self); }
};

struct BinaryFloatMeta : at::TensorIteratorBase {
  void meta(const at::Tensor& self, const at::Tensor& other) {
    build_borrowing_binary_float_op(maybe_get_output(), self, other);
  }
};

// For an op that refuses integers.
template <class Meta>
void define_for_floats(Registry& ops, const std::string& name, const Formula& formula) {
  define_pointwise<Meta>(ops, name, [name, formula](const Operands& x) {
    TORCH_CHECK_NOT_IMPLEMENTED(x.is_float(), name, " is only implemented for floating-point tensors");
    return formula(x);
  });
}

// log(exp(x) + exp(y))
ir::Expr log_add_exp(const ir::Expr& x, const ir::Expr& y);
ir::Expr hypotenuse(const ir::Expr& x, const ir::Expr& y);

inline ir::Expr unary(ir::Op op, ir::Expr x) { return ir::apply(op, {std::move(x)}); }
inline ir::Expr maximum(ir::Expr x, ir::Expr y) { return ir::apply(ir::Op::Maximum, {std::move(x), std::move(y)}); }
inline ir::Expr minimum(ir::Expr x, ir::Expr y) { return ir::apply(ir::Op::Minimum, {std::move(x), std::move(y)}); }

}  // namespace torchwick::backend
