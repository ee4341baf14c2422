#pragma once

#include "torch/dispatch/recorder.h"

// The graph has no complex type: a complex64 tensor is pairs of f32, so its ops fuse as any others do.
namespace torchwick::backend {

struct Complex {
  ir::Expr re;
  ir::Expr im;

  Complex operator+(const Complex& other) const { return {re + other.re, im + other.im}; }
  Complex operator-(const Complex& other) const { return {re - other.re, im - other.im}; }
  Complex operator*(const Complex& other) const {
    return {re * other.re - im * other.im, re * other.im + im * other.re};
  }
  Complex operator*(const ir::Expr& factor) const { return {re * factor, im * factor}; }
  Complex conjugate() const { return {re, -im}; }
  Complex at(const ir::Layout& index) const { return {reindex(re, {index}), reindex(im, {index})}; }
};

Complex complex_of(const at::Scalar& value);
// The point of the unit circle at `angle`.
Complex turn(const ir::Expr& angle);

// Between `count` numbers, and one expression over (count, 2).
ir::Expr to_pairs(const Complex& value, int64_t count);
Complex from_pairs(const ir::Expr& pairs, int64_t count);

// A view with one more dimension, of the numbers as they are stored: without a pending conjugation or negation.
at::Tensor real_parts(const at::Tensor& complex);

// Broadcasts. The tensor may be real, or a scalar on the CPU.
Complex read_complex(Recorder& recorder, const at::Tensor& tensor, at::IntArrayRef shape);
// A real tensor gets the real part.
void write_complex(Recorder& recorder, const at::Tensor& tensor, const Complex& value);

}  // namespace torchwick::backend
