#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace torchwick::backend {

// A forward pass. Its tensors are (batch, heads, queries or keys, depth), and the additive `mask` may be undefined.
struct Attended {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;
  bool is_causal;
  double scale;
  at::Tensor out;
  at::Tensor log_sum_exp;
};

// Those of the query, the key and the value.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_gradients(const Attended& forward, const at::Tensor& gradient);

}  // namespace torchwick::backend
