#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace torchwick::backend {

// `copy_` from the CPU to the device, and from the device to the CPU.
void upload(const at::Tensor& to, const at::Tensor& from);
void download(const at::Tensor& to, const at::Tensor& from);

// Copies whole storages to the CPU in one readback. Tensors keep their strides, and share memory if they did.
std::vector<at::Tensor> download_all(const std::vector<at::Tensor>& tensors);

// A number that changes with a CPU tensor's version, address, layout, or a sample of its contents.
uint64_t fingerprint(const at::Tensor& tensor);

}  // namespace torchwick::backend
