#include "torch/ops/complex/numbers.h"

#include <ATen/ops/view_as_real.h>

#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

// Reading and writing apply a tensor's flags alike.
Complex with_flags_applied(const Complex& value, const at::Tensor& tensor) {
  return {tensor.is_neg() ? -value.re : value.re, tensor.is_neg() != tensor.is_conj() ? -value.im : value.im};
}

}  // namespace

Complex complex_of(const at::Scalar& value) {
  const c10::complex<double> number = value.toComplexDouble();
  return {real(number.real()), real(number.imag())};
}

Complex turn(const ir::Expr& angle) { return {unary(ir::Op::Cos, angle), unary(ir::Op::Sin, angle)}; }

ir::Expr to_pairs(const Complex& value, int64_t count) {
  const Complex twice = value.at(ir::repeating(count, 2, 1));
  return where(equal(coordinate({count, 2}, 1), ir::int32(0)), twice.re, twice.im);
}

Complex from_pairs(const ir::Expr& pairs, int64_t count) {
  return {reindex(pairs, {ir::Layout({{count, 2}})}), reindex(pairs, {ir::Layout({{count, 2}}, 1)})};
}

at::Tensor real_parts(const at::Tensor& complex) {
  const at::Tensor plain = complex.alias();
  plain._set_conj(false);
  plain._set_neg(false);
  return at::view_as_real(plain);
}

Complex read_complex(Recorder& recorder, const at::Tensor& tensor, at::IntArrayRef shape) {
  if (tensor.dim() == 0 && tensor.is_cpu()) return complex_of(tensor.item());
  if (tensor.scalar_type() != at::kComplexFloat) return {cast(recorder.read(tensor, shape), ir::DType::F32), real(0)};
  const at::Tensor parts = real_parts(tensor);
  return with_flags_applied({recorder.read(parts.select(-1, 0), shape), recorder.read(parts.select(-1, 1), shape)},
                            tensor);
}

void write_complex(Recorder& recorder, const at::Tensor& tensor, const Complex& value) {
  if (tensor.scalar_type() != at::kComplexFloat) return recorder.write(tensor, value.re);
  if (tensor.numel() > 0)
    recorder.write(real_parts(tensor), to_pairs(with_flags_applied(value, tensor), tensor.numel()));
}

}  // namespace torchwick::backend
