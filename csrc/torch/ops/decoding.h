#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

// Ops for the decode loop that ATen lacks.
namespace torchwick::backend {

// How attention turns the product of a query and a key into a score.
struct Scoring {
  std::optional<double> scale;
  // A score s becomes soft_cap * tanh(s / soft_cap).
  std::optional<double> soft_cap;
  // For each head of queries, the score of one more key, whose value is zero.
  std::optional<at::Tensor> sinks;
  // Is added to the scores, and broadcasts to (batch, heads, queries, keys).
  std::optional<at::Tensor> bias;
};

// Attention in which each query sees the keys from `first` to before `end`. Those broadcast to (batch, heads, queries).
at::Tensor attend_between(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& first, const at::Tensor& end, const Scoring& scoring);

// The same, over caches of shape (slots, depth). `pages` lists, for each batch row and head of keys, the first slot of
// each of its pages. A write just before, of a key for each query, may become part of it. So those keys must be in the
// order (rows, heads, queries), and no row may see one that was written for another.
//
// This and the next two check no slot, and nothing in their plans depends on the size of a cache that fits one binding.
at::Tensor attend_paged(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                        const at::Tensor& pages, int64_t page_length, const at::Tensor& first, const at::Tensor& end,
                        const Scoring& scoring);
// `slots` is an int32 for each of the `rows`. A Q8_0 cache rounds them.
void write_slots(const at::Tensor& cache, const at::Tensor& slots, const at::Tensor& rows);
at::Tensor read_slots(const at::Tensor& cache, const at::Tensor& slots);

// A contiguous cache of (rows, heads, slots, depth), with more slots. It keeps the first `kept`, and makes no plan.
at::Tensor grown(const at::Tensor& cache, int64_t slots, int64_t kept);

// A matrix of Gumbel noise. Each row takes the numbers of its seed's stream from its counter on; both are int64.
at::Tensor gumbel_noise(const at::Tensor& seeds, const at::Tensor& counters, const std::vector<int64_t>& sizes);

}  // namespace torchwick::backend
