#include "torch/dispatch/call.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

namespace torchwick::backend {

Call::Call(std::span<const c10::IValue> arguments, Form form, size_t output_count)
    : arguments_(arguments), form_(form) {
  if (form == Form::InPlace) outputs_[0] = arguments[0].toTensor();
  for (size_t i = 0; form == Form::Out && i < output_count; ++i)
    outputs_[i] = arguments.last(output_count)[i].toTensor();
}

const at::Tensor& Call::set_output(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                                   at::TensorOptions options) {
  at::Tensor& output = outputs_[index];
  const at::ScalarType dtype = options.dtype().toScalarType();
  if (makes_outputs()) {
    const c10::Device device = options.device().type() == kWebGpu ? options.device() : c10::Device(kWebGpu);
    return output = new_tensor(sizes, strides, dtype, device);
  }

  TORCH_CHECK(output.scalar_type() == dtype, "Expected out tensor to have dtype ", dtype, ", but got ",
              output.scalar_type(), " instead");
  if (form_ == Form::InPlace) {
    TORCH_CHECK(output.sizes() == sizes, "output with shape ", output.sizes(), " doesn't match the broadcast shape ",
                sizes);
  } else if (at::native::resize_output(output, sizes) && !strides.empty()) {
    output.as_strided_(sizes, strides);
  }
  at::assert_no_internal_overlap(output);
  return output;
}

const at::Tensor& Call::set_output_like(const at::Tensor& like, at::IntArrayRef sizes) {
  if (like.suggest_memory_format() == at::MemoryFormat::Contiguous) return set_output(sizes, like.options());
  return set_output(
      0, sizes, sizes.size() == 4 ? c10::get_channels_last_strides_2d(sizes) : c10::get_channels_last_strides_3d(sizes),
      like.options());
}

void Call::deliver(const at::Tensor& result, size_t index) {
  if (makes_outputs()) {
    outputs_[index] = result;
  } else {
    write(set_output(index, result.sizes(), {}, result.options()), read(result));
  }
}

}  // namespace torchwick::backend
