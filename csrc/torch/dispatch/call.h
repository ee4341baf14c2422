#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

#include "torch/dispatch/recorder.h"

namespace torchwick::backend {

// A mutating op writes to arguments that it does not return.
enum class Form : uint8_t { Functional, InPlace, Out, Mutating };

// One call of an op, in any of its forms: the arguments, the outputs that it makes or was given, and its nodes.
class Call : public Recorder {
 public:
  Call() = default;
  Call(std::span<const c10::IValue> arguments, Form form, size_t output_count);

  const c10::IValue& argument(size_t index) const { return arguments_[index]; }
  std::span<const c10::IValue> arguments() const { return arguments_; }
  Form form() const { return form_; }

  // Makes, resizes or checks the output. No strides means contiguous.
  const at::Tensor& set_output(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
  const at::Tensor& set_output(at::IntArrayRef sizes, at::TensorOptions options) {
    return set_output(0, sizes, {}, options);
  }
  // In the dtype and memory format of `like`.
  const at::Tensor& set_output_like(const at::Tensor& like, at::IntArrayRef sizes);
  // Makes a new tensor, which other ops computed, the output.
  void deliver(const at::Tensor& result, size_t index = 0);
  // Undefined for a functional op until it is set.
  const at::Tensor& output(size_t index = 0) const { return outputs_[index]; }

 private:
  bool makes_outputs() const { return form_ == Form::Functional || form_ == Form::Mutating; }

  std::span<const c10::IValue> arguments_;
  Form form_ = Form::Functional;
  std::array<at::Tensor, 5> outputs_;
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

inline bool is_given(const std::optional<at::Tensor>& tensor) { return tensor && tensor->defined(); }

// For ops that PyTorch defines for floats alone. Those that the device cannot compute with go to the CPU.
inline void require_float(const at::Tensor& tensor, std::string_view op) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_float(dtype_of(tensor)), op, " is not implemented for ", tensor.scalar_type());
}

// Checks the arguments and sets the outputs as the CPU would.
template <class Meta, class... Arguments>
auto check(Call& call, const Arguments&... arguments) {
  return Checked<Meta>(call).meta(arguments...);
}

}  // namespace torchwick::backend
