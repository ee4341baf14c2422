#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "torch/dispatch/registry.h"

// Making, viewing and resizing tensors. None of it needs a kernel.
namespace torchwick::backend {
namespace {

using at::IntArrayRef;
using at::Tensor;

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                     std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return new_tensor(sizes, strides, c10::dtype_or_default(dtype), device.value_or(kWebGpu));
}

Tensor empty(IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
             std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  Tensor tensor = empty_strided(sizes, {}, dtype, layout, device, pinned);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// Grows the storage first, so that a failure leaves the tensor as it was.
void set_layout(const Tensor& tensor, const c10::Storage& storage, int64_t offset, IntArrayRef sizes,
                IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  const at::DimVector chosen = strides.empty() ? c10::contiguous_strides(sizes) : at::DimVector(strides);
  const size_t needed = at::detail::computeStorageNbytes(sizes, chosen, tensor.itemsize(), offset);
  if (needed > storage.nbytes()) resize_storage(storage, static_cast<int64_t>(needed));
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::DimVector(sizes), chosen, offset);
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) set_layout(self, self.storage(), self.storage_offset(), sizes, {});
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema fixes the signature.
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the schema fixes the signature.
Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\"");
  set_layout(self, storage, offset, sizes, strides);
  return self;
}

Tensor& set_empty(Tensor& self) { return set_storage(self, new_storage(0, self.device()), 0, {0}, {}); }

// Module.to() keeps a parameter, and so its ties, only if its data can be swapped for the moved data.
bool can_swap_data(const Tensor& self, const Tensor& from) {
  const auto plain = [](const Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_cuda() || on_webgpu(tensor)) && tensor.layout() == at::kStrided &&
           !tensor.is_quantized() && !tensor.is_nested();
  };
  return (plain(self) && plain(from)) || self.key_set() == from.key_set();
}

}  // namespace

void define_tensor_ops(Registry& ops) {
  torch::Library& library = ops.library();
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("set_", &set_empty);
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(&at::native::set_));
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("is_set_to", &at::native::is_set_to);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", static_cast<Tensor (*)(const Tensor&, IntArrayRef)>(&at::native::view));
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("unfold", &at::native::unfold);
  library.impl("view_as_real", &at::native::view_as_real);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("record_stream", [](Tensor& /*self*/, c10::Stream /*stream*/) {});
  library.impl("_has_compatible_shallow_copy_type", &can_swap_data);

  auto* autograd =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradPrivateUse1, __FILE__, __LINE__);
  autograd->impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}

}  // namespace torchwick::backend
