#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

// Ops for the decode loop that ATen lacks.
namespace torchwick::backend {

// Attention in which each query sees the keys from `first` to before `end`. Those broadcast to (batch, heads, queries).
at::Tensor attend_between(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& first, const at::Tensor& end, std::optional<double> scale);

// The same, over caches of shape (pages, page length, depth). `pages` lists, for each batch row and head of keys, the
// numbers of its pages, which are not checked. With one query a row, no row may see a key that was just written for
// another.
at::Tensor attend_paged(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                        const at::Tensor& pages, const at::Tensor& first, const at::Tensor& end, double scale);

// Adds Gumbel noise, after which the largest score is a draw from their softmax. `stream` holds a generator's seed and
// the offset of step 0, on the device.
at::Tensor perturb(const at::Tensor& scores, const at::Tensor& stream, const at::Tensor& step);

}  // namespace torchwick::backend
