#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "runtime/runtime.h"

namespace torchwick::backend {

// `copy_` from the CPU to the device, and from the device to the CPU.
void upload(const at::Tensor& to, const at::Tensor& from);
void download(const at::Tensor& to, const at::Tensor& from);

// Copies whole storages to the CPU in one readback. Tensors keep their strides, and share memory if they did.
std::vector<at::Tensor> download_all(const std::vector<at::Tensor>& tensors);

// For each CPU tensor, a hash of every byte from its first element to its last.
std::vector<uint64_t> content_hashes(const std::vector<at::Tensor>& tensors);

}  // namespace torchwick::backend
