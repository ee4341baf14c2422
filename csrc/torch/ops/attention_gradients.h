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

// A query whose every key is masked by a finite number below this attends evenly. Its log-sum-exp has lost their count,
// so masked weights are scaled to their own sum.
constexpr double kSwallowingMask = -1e7;

// Those of the query, the key and the value.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_gradients(const Attended& forward, const at::Tensor& gradient);

// Whether the device has kernels for them. Otherwise they are made of matmuls.
bool has_fused_gradients(const Attended& forward);
void write_fused_gradients(const Attended& forward, const at::Tensor& gradient, const at::Tensor& to_query,
                           const at::Tensor& to_key, const at::Tensor& to_value);

}  // namespace torchwick::backend
