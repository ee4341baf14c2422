#include <torch/library.h>

#include "torch/device/quantized.h"
#include "torch/errors.h"
#include "torch/ops/pairs.h"
#include "torch/ops/pointwise.h"

// The experts of a mixture: frozen SwiGLU ones as one op, and any others as two matmuls.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;

// These bound the temporaries, and keep the terms of the last sum within one binding.
constexpr int64_t kMostPairs = 16384;
constexpr int64_t kMostTerms = 32 * kMiB;

void check_arguments(const Tensor& hidden, const Tensor& chosen, const Tensor& weights, const Tensor& gate_up,
                     const Tensor& down, int64_t first, int64_t total) {
  TORCH_CHECK(down.dim() == 3 && down.numel() > 0 &&
                  gate_up.sizes() == at::IntArrayRef({down.size(0), 2 * down.size(2), down.size(1)}),
              "experts: expected weights of shapes (experts, 2 * inner, hidden) and (experts, hidden, inner), but got ",
              gate_up.sizes(), " and ", down.sizes());
  TORCH_CHECK(gate_up.is_contiguous() && down.is_contiguous(), "experts: the experts' weights must be contiguous");
  TORCH_CHECK(hidden.dim() > 1 && hidden.size(-1) == down.size(1), "experts: expected tokens of size ", down.size(1),
              ", but got shape ", hidden.sizes());
  TORCH_CHECK(chosen.dim() > 1 && chosen.size(-1) > 0 && chosen.sizes() == weights.sizes() &&
                  chosen.numel() / chosen.size(-1) == hidden.numel() / hidden.size(-1),
              "experts: expected a row of choices and of their weights for each token of ", hidden.sizes(),
              ", but got shapes ", chosen.sizes(), " and ", weights.sizes());
  TORCH_CHECK(hidden.is_floating_point() && weights.is_floating_point() && gate_up.dtype() == hidden.dtype() &&
                  down.dtype() == hidden.dtype(),
              "experts: expected tokens and weights of one floating dtype, but got ", hidden.dtype(), ", ",
              gate_up.dtype(), " and ", down.dtype());
  TORCH_CHECK(chosen.scalar_type() == at::kLong || chosen.scalar_type() == at::kInt,
              "experts: expected int32 or int64 choices, but got ", chosen.dtype());
  TORCH_CHECK(first >= 0 && total <= INT32_MAX && first <= total - down.size(0), "experts: ", down.size(0),
              " experts from number ", first, " on are not among ", total);
}

// Calls `work` for each chunk of the tokens, with its pairs, and with what gives its part of a tensor. That has a row
// for each token, or for each pair.
template <class Work>
void for_each_chunk(const Tensor& chosen, const Tensor& stack, int64_t first, int64_t total, bool needs_tiles,
                    const Work& work) {
  const int64_t all_tokens = chosen.numel() / chosen.size(-1);
  const int64_t most_pairs = std::min(kMostPairs, kMostTerms / std::max(stack.size(1), stack.size(2)));
  const int64_t chunk = std::max<int64_t>(most_pairs / chosen.size(-1), 1);
  with_torch_errors([&] {
    Recorder recorder;
    for (int64_t start = 0; start < all_tokens; start += chunk) {
      const int64_t tokens = std::min(chunk, all_tokens - start);
      const auto part = [&](const Tensor& tensor) {
        const int64_t length = tensor.numel() / all_tokens;
        return reindex(recorder.read(tensor), {ir::Layout::contiguous(tokens * length, start * length)});
      };
      Pairs pairs(recorder, {.chosen = part(chosen),
                             .tokens = tokens,
                             .first = first,
                             .held = stack.size(0),
                             .total = total,
                             .are_quantized = format_of(stack) != nullptr,
                             .needs_tiles = needs_tiles});
      work(recorder, pairs, part);
    }
    recorder.run();
  });
}

std::pair<Expr, Expr> gate_and_up(Pairs& pairs, const Expr& hidden, const Tensor& gate_up) {
  const int64_t inner = gate_up.size(1) / 2;
  const Expr rows = pairs.lay_out_tokens(hidden, gate_up.size(2));
  return {pairs.project(rows, gate_up.narrow(1, 0, inner)), pairs.project(rows, gate_up.narrow(1, inner, inner))};
}

Tensor experts(const Tensor& hidden, const Tensor& chosen, const Tensor& weights, const Tensor& gate_up,
               const Tensor& down, int64_t first, int64_t total) {
  check_arguments(hidden, chosen, weights, gate_up, down, first, total);
  Tensor out = new_tensor(hidden.sizes(), {}, hidden.scalar_type(), hidden.device());
  for_each_chunk(chosen, down, first, total, false, [&](Recorder& /*recorder*/, Pairs& pairs, const auto& part) {
    const auto [gate, up] = gate_and_up(pairs, part(hidden), gate_up);
    pairs.project_and_sum(unary(ir::Op::Silu, gate) * up, down, widened(part(weights)), part(out));
  });
  return out;
}

// The gradients of the tokens and of their choices' weights.
std::tuple<Tensor, Tensor> frozen_experts_backward(const Tensor& gradient, const Tensor& hidden, const Tensor& chosen,
                                                   const Tensor& weights, const Tensor& gate_up, const Tensor& down,
                                                   int64_t first, int64_t total) {
  check_arguments(hidden, chosen, weights, gate_up, down, first, total);
  TORCH_CHECK(gradient.sizes() == hidden.sizes(), "experts: the gradient has shape ", gradient.sizes(), ", not ",
              hidden.sizes());
  Tensor to_hidden = new_tensor(hidden.sizes(), {}, hidden.scalar_type(), hidden.device());
  Tensor to_weights = new_tensor(weights.sizes(), {}, weights.scalar_type(), hidden.device());
  const int64_t inner = down.size(2);
  for_each_chunk(chosen, down, first, total, true, [&](Recorder& recorder, Pairs& pairs, const auto& part) {
    const auto [gate, up] = gate_and_up(pairs, part(hidden), gate_up);
    const Expr to_active = pairs.project(pairs.lay_out_tokens(part(gradient), down.size(1)), down.mT());
    const int64_t rows = gate->count() / inner;
    const Expr share = unary(ir::Op::Sigmoid, gate);
    recorder.store(part(to_weights),
                   pairs.in_order(recorder.reduce(ir::Op::Add, to_active * gate * share * up, rows, inner), 1));
    const Expr to_both = recorder.temporary(dtype_of(hidden), 2 * rows * inner);
    const auto half = [&](int64_t which) { return reindex(to_both, {ir::narrowing(rows, 2, inner, which, 1)}); };
    recorder.store(half(0), to_active * up * share * (real(1) + gate * (real(1) - share)));
    recorder.store(half(1), to_active * gate * share);
    pairs.project_and_sum(to_both, gate_up.mT(), widened(part(weights)), part(to_hidden));
  });
  return {to_hidden, to_weights};
}

// The ops below take stacks of the shape (experts, outputs, inputs). The number after the last expert's marks a pair
// that adds nothing.
void check_rows(const Tensor& rows, int64_t count, const Tensor& chosen, const Tensor& stack) {
  TORCH_CHECK(chosen.dim() == 2 && chosen.size(1) > 0 && stack.dim() == 3 && stack.numel() > 0 &&
                  (stack.is_contiguous() || stack.mT().is_contiguous()) &&
                  rows.sizes() == at::IntArrayRef({count, stack.size(2)}) && rows.dtype() == stack.dtype(),
              "experts: rows of shape ", rows.sizes(), " and dtype ", rows.dtype(), " do not suit choices of shape ",
              chosen.sizes(), " and dense weights of shape ", stack.sizes(), " and dtype ", stack.dtype());
}

// Gives a row for each pair.
Tensor enter_experts(const Tensor& hidden, const Tensor& chosen, const Tensor& up) {
  check_rows(hidden, chosen.size(0), chosen, up);
  Tensor out = new_tensor({chosen.numel(), up.size(1)}, {}, hidden.scalar_type(), hidden.device());
  for_each_chunk(chosen, up, 0, up.size(0) + 1, !up.is_contiguous(),
                 [&](Recorder& recorder, Pairs& pairs, const auto& part) {
                   const Expr products = pairs.project(pairs.lay_out_tokens(part(hidden), up.size(2)), up);
                   recorder.store(part(out), pairs.in_order(products, up.size(1)));
                 });
  return out;
}

// Takes such rows, and sums them by token.
Tensor leave_experts(const Tensor& active, const Tensor& chosen, const Tensor& shares, const Tensor& down) {
  check_rows(active, chosen.numel(), chosen, down);
  Tensor out = new_tensor({chosen.size(0), down.size(1)}, {}, active.scalar_type(), active.device());
  for_each_chunk(chosen, down, 0, down.size(0) + 1, !down.is_contiguous(),
                 [&](Recorder& /*recorder*/, Pairs& pairs, const auto& part) {
                   pairs.project_and_sum(pairs.lay_out_pairs(part(active), down.size(2)), down,
                                         widened(part(shares.expand(chosen.sizes()))), part(out));
                 });
  return out;
}

// For each expert, the sum over its pairs of the token's row, as a column, times the pair's row. It is in f32.
Tensor expert_outer_products(const Tensor& of_tokens, const Tensor& of_pairs, const Tensor& chosen, int64_t count) {
  TORCH_CHECK(chosen.dim() == 2 && chosen.size(1) > 0 && of_tokens.dim() == 2 && of_pairs.dim() == 2 &&
                  of_tokens.size(0) == chosen.size(0) && of_pairs.size(0) == chosen.numel() &&
                  std::min({count, of_tokens.size(1), of_pairs.size(1)}) > 0,
              "experts: rows of shapes ", of_tokens.sizes(), " and ", of_pairs.sizes(),
              " do not suit choices of shape ", chosen.sizes());
  Tensor sums = of_tokens.new_zeros({count, of_tokens.size(1), of_pairs.size(1)}, at::kFloat);
  for_each_chunk(chosen, sums, 0, count + 1, true, [&](Recorder& /*recorder*/, Pairs& pairs, const auto& part) {
    const Expr left = pairs.lay_out_tokens(part(of_tokens), sums.size(1));
    pairs.add_outer_products(left, pairs.lay_out_pairs(part(of_pairs), sums.size(2)), sums);
  });
  return sums;
}

}  // namespace

void define_expert_ops(Registry& /*ops*/) {
  auto* library = new torch::Library(torch::Library::FRAGMENT, "torchwick", std::nullopt, __FILE__, __LINE__);
  const auto define = [&](const std::string& schema, auto* kernel) {
    library->def(schema.c_str(), torch::dispatch(c10::DispatchKey::PrivateUse1, kernel));
  };
  // The weights are those of the experts from number `first` on, out of `total`. Choices of any other add nothing.
  const std::string swiglu =
      "Tensor hidden, Tensor chosen, Tensor weights, Tensor gate_up, Tensor down, int first, int total";
  define("experts(" + swiglu + ") -> Tensor", &experts);
  define("frozen_experts_backward(Tensor gradient, " + swiglu + ") -> (Tensor, Tensor)", &frozen_experts_backward);
  define("enter_experts(Tensor hidden, Tensor chosen, Tensor up) -> Tensor", &enter_experts);
  define("leave_experts(Tensor active, Tensor chosen, Tensor shares, Tensor down) -> Tensor", &leave_experts);
  define("expert_outer_products(Tensor of_tokens, Tensor of_pairs, Tensor chosen, int count) -> Tensor",
         &expert_outer_products);
}

}  // namespace torchwick::backend
