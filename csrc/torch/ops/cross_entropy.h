#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace torchwick::backend {

// Each row's loss in f32, and if wanted, its gradient in the logits' dtype. A row whose target is `ignored` has
// neither. Last, if wanted, comes the entropy of each row's softmax.
std::tuple<at::Tensor, std::optional<at::Tensor>, std::optional<at::Tensor>> cross_entropy(
    const at::Tensor& logits, const at::Tensor& targets, int64_t ignored, bool wants_gradient, bool wants_entropy);

}  // namespace torchwick::backend
