#include "torch/device/quantized.h"

#include <c10/util/accumulate.h>

#include "torch/device/storage.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

void check_decoded_dtype(at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16,
              "quantised weights stand for float32, float16 or bfloat16, not ", dtype);
}

}  // namespace

at::Tensor as_quantized(const at::Tensor& groups, std::string_view format, at::IntArrayRef shape,
                        at::ScalarType dtype) {
  const ir::BlockFormat& blocks = ir::block_format(format);
  const int64_t count = c10::multiply_integers(shape);
  check_decoded_dtype(dtype);
  TORCH_CHECK(count > 0 && count <= INT32_MAX, "a quantised tensor holds 1 to 2^31 - 1 elements, not ", count);
  TORCH_CHECK(on_webgpu(groups) && groups.storage().use_count() == 1 && format_of(groups) == nullptr &&
                  std::cmp_equal(groups.storage().nbytes(), blocks.bytes_for(count)),
              "expected the only tensor over ", blocks.bytes_for(count), " bytes on the device");

  const int64_t bytes = count * static_cast<int64_t>(c10::elementSize(dtype));
  Allocation& source = *allocation_of(groups.storage());
  check_has_memory(source);
  const c10::Storage storage = storage_over(
      {.bytes = bytes, .block = std::move(source.block), .format = &blocks, .decoded = dtype}, groups.device());
  groups.set_();
  return tensor_over(storage, dtype, shape, {}, 0);
}

at::Tensor with_decoded_dtype(const at::Tensor& tensor, at::ScalarType dtype) {
  check_decoded_dtype(dtype);
  TORCH_CHECK(format_of(tensor) != nullptr, "expected a quantised tensor");
  const Allocation& source = *allocation_of(tensor.storage());
  Allocation borrowed{.bytes = source.count() * static_cast<int64_t>(c10::elementSize(dtype)),
                      .block = runtime::Block(source.block.get(), {}),
                      .format = source.format,
                      .decoded = dtype,
                      .lender = tensor.storage()};
  return tensor_over(storage_over(std::move(borrowed), tensor.device()), dtype, tensor.sizes(), tensor.strides(),
                     tensor.storage_offset());
}

at::Tensor groups_of(const at::Tensor& tensor) {
  TORCH_CHECK(format_of(tensor) != nullptr, "expected a quantised tensor");
  const Allocation& source = *allocation_of(tensor.storage());
  TORCH_CHECK(tensor.is_contiguous() && tensor.numel() == source.count(), "expected all of a quantised tensor");
  const int64_t bytes = source.stored_bytes();
  Allocation borrowed{.bytes = bytes, .block = runtime::Block(source.block.get(), {}), .lender = tensor.storage()};
  return tensor_over(storage_over(std::move(borrowed), tensor.device()), at::kByte, {bytes}, {}, 0);
}

const ir::BlockFormat* format_of(const at::Tensor& tensor) {
  const Allocation* allocation = on_webgpu(tensor) ? allocation_of(tensor.storage()) : nullptr;
  return allocation != nullptr ? allocation->format : nullptr;
}

at::Tensor expanded_if_reinterpreted(const at::Tensor& tensor) {
  if (format_of(tensor) == nullptr) return tensor;
  const Allocation& allocation = *allocation_of(tensor.storage());
  if (allocation.decoded == tensor.scalar_type()) return tensor;
  // A wrapper of the bare address has a storage of its own, but that leads to the same allocation.
  const at::Tensor floats = tensor_over(tensor.storage(), allocation.decoded, {allocation.count()}, {}, 0).clone();
  return tensor_over(floats.storage(), tensor.scalar_type(), tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

}  // namespace torchwick::backend
