#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "torch/recorder.h"

namespace torchwick::backend {

// A node for (batch, heads, length, depth) tensors, with no mask and no bounds on the keys yet.
ir::Node attention_node(Recorder& recorder, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const at::Tensor& out, std::optional<double> scale);

}  // namespace torchwick::backend
