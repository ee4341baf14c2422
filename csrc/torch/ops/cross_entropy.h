#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace torchwick::backend {

// Each row's loss in f32, and if wanted, its gradient in the logits' dtype. A row whose target is `ignored` has
// neither.
std::tuple<at::Tensor, std::optional<at::Tensor>> cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                                                int64_t ignored, bool wants_gradient);

}  // namespace torchwick::backend
