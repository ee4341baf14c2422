#pragma once

#include <ATen/core/Tensor.h>

#include "ir/graph.h"
#include "runtime/runtime.h"

namespace torchwick::backend {

constexpr c10::DeviceType kWebGpu = c10::DeviceType::PrivateUse1;

// The context of a storage's DataPtr. The pointer itself is a unique number that is never dereferenced.
struct Allocation {
  int64_t bytes;
  // Null for a tensor that was made under a trace.
  runtime::Block block;
  const void* address = nullptr;
  // For quantised memory. `bytes` is then the size of the floats that it stands for.
  const ir::BlockFormat* format = nullptr;
  at::ScalarType decoded = at::kByte;
  // The owner of `block`, if that is only borrowed.
  c10::Storage lender = {};

  int64_t count() const { return bytes / static_cast<int64_t>(c10::elementSize(decoded)); }
  int64_t stored_bytes() const { return format != nullptr ? format->bytes_for(count()) : bytes; }
};

constexpr const char* kReadOnly = "quantised weights cannot be changed in place; clone() the tensor to expand it";

inline bool on_webgpu(const at::Tensor& tensor) { return tensor.device().type() == kWebGpu; }

c10::Allocator* device_allocator();
// Null for a storage of no bytes.
Allocation* allocation_of(const c10::Storage& storage);
void check_has_memory(const Allocation& allocation);

// A tensor of the current device, whose memory is the host's. To every op it is like any other.
at::Tensor bytes_in_host_memory(int64_t bytes);
bool is_in_host_memory(const at::Tensor& tensor);
// The memory behind a tensor, for ops that need its contents now.
runtime::Memory& memory_of(const at::Tensor& tensor);

c10::Storage new_storage(int64_t bytes, c10::Device device);
c10::Storage storage_over(Allocation allocation, c10::Device device);
at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                       int64_t offset);
// No strides means contiguous.
at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype, c10::Device device);
// Keeps the contents that still fit.
void resize_storage(const c10::Storage& storage, int64_t bytes);

c10::DeviceIndex& current_device();

}  // namespace torchwick::backend
