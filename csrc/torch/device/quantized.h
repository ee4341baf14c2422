#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "ir/blocks.h"

// A quantised tensor is an ordinary float tensor to torch. Only its storage knows better, and kernels decode it as they
// read. So it works in every op and every view, but only `write_slots` can write it.
namespace torchwick::backend {

// Takes the memory of `groups`, a byte tensor laid out as ir/blocks.h says, and leaves that tensor empty.
at::Tensor as_quantized(const at::Tensor& groups, std::string_view format, at::IntArrayRef shape, at::ScalarType dtype);

// A quantised tensor over the same blocks, which stands for floats of another dtype.
at::Tensor with_decoded_dtype(const at::Tensor& tensor, at::ScalarType dtype);

// The bytes that `as_quantized` took, which are still the tensor's.
at::Tensor groups_of(const at::Tensor& tensor);

// Null for any other tensor.
const ir::BlockFormat* format_of(const at::Tensor& tensor);

// Serialisation copies storages as bytes. Those must be the bytes of the floats that the storage stands for.
at::Tensor expanded_if_reinterpreted(const at::Tensor& tensor);

}  // namespace torchwick::backend
