#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

#include "torch/recorder.h"

namespace torchwick::backend {

enum class Form : uint8_t { Functional, InPlace, Out };

// One call of an op, in any of its forms: the arguments, the outputs that it makes or was given, and its nodes.
class Call : public Recorder {
 public:
  Call() = default;
  Call(std::span<const c10::IValue> arguments, Form form, size_t output_count);

  const c10::IValue& argument(size_t index) const { return arguments_[index]; }
  Form form() const { return form_; }

  // Makes, resizes or checks the output. No strides means contiguous.
  const at::Tensor& set_output(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
  const at::Tensor& set_output(at::IntArrayRef sizes, at::TensorOptions options) {
    return set_output(0, sizes, {}, options);
  }
  // Undefined for a functional op until it is set.
  const at::Tensor& output(size_t index = 0) const { return outputs_[index]; }

 private:
  std::span<const c10::IValue> arguments_;
  Form form_ = Form::Functional;
  std::array<at::Tensor, 3> outputs_;
};

template <class Meta, class SetOutput = decltype(&at::impl::MetaBase::set_output_raw_strided)>
class Checked;

// Runs one of PyTorch's own meta functions, for its shapes, type promotion and error messages. `Names` is the last
// parameter of some torch versions.
template <class Meta, class... Names>
class Checked<Meta,
              void (at::impl::MetaBase::*)(int64_t, at::IntArrayRef, at::IntArrayRef, at::TensorOptions, Names...)>
    final : public Meta {
 public:
  explicit Checked(Call& call) : call_(call) {}

  using Meta::maybe_get_output;
  const at::Tensor& maybe_get_output(int64_t index) override { return call_.output(index); }

  void set_output_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options,
                          Names... names) override {
    set_output_raw_strided(index, sizes, strides, options, names...);
  }

  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options,
                              [[maybe_unused]] Names... names) override {
    call_.set_output(index, sizes, strides, options);
    if constexpr (std::is_base_of_v<at::TensorIteratorBase, Meta>) {
      Meta::set_output_raw_strided(index, sizes, strides, options, names...);
    }
  }

 private:
  Call& call_;
};

// Checks the arguments and sets the outputs as the CPU would.
template <class Meta, class... Arguments>
auto check(Call& call, const Arguments&... arguments) {
  return Checked<Meta>(call).meta(arguments...);
}

}  // namespace torchwick::backend
