#include <torch/library.h>

#include "torch/device/quantized.h"
#include "torch/errors.h"
#include "torch/ops/decoding.h"
#include "torch/ops/pairs.h"
#include "torch/ops/pointwise.h"

// The experts of a mixture: SwiGLU ones as one op, and any others as two matmuls.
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

// Calls `work` for each chunk of the tokens, with its pairs, and with what gives its part of a tensor.
template <class Work>
void for_each_chunk(const Tensor& chosen, const Tensor& down, int64_t first, int64_t total, bool needs_tiles,
                    const Work& work) {
  const int64_t all_tokens = chosen.numel() / chosen.size(-1);
  const int64_t chunk = most_expert_tokens(chosen.size(-1), down.size(1));
  with_torch_errors([&] {
    Recorder recorder;
    for (int64_t start = 0; start < all_tokens; start += chunk) {
      const int64_t tokens = std::min(chunk, all_tokens - start);
      const auto part = [&](const Tensor& tensor) {
        const int64_t length = tensor.size(-1);
        return reindex(recorder.read(tensor), {ir::Layout::contiguous(tokens * length, start * length)});
      };
      Pairs pairs(recorder, {.chosen = part(chosen),
                             .tokens = tokens,
                             .first = first,
                             .held = down.size(0),
                             .total = total,
                             .are_quantized = format_of(down) != nullptr,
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

Pairs pairs_for(Recorder& recorder, const Tensor& rows, int64_t row_count, const Tensor& chosen, const Tensor& stack) {
  TORCH_CHECK(chosen.dim() == 2 && chosen.numel() > 0 && stack.dim() == 3 && stack.is_contiguous() &&
                  rows.sizes() == at::IntArrayRef({row_count, stack.size(2)}) && rows.dtype() == stack.dtype(),
              "experts: rows of shape ", rows.sizes(), " and dtype ", rows.dtype(), " do not suit choices of shape ",
              chosen.sizes(), " and contiguous weights of shape ", stack.sizes(), " and dtype ", stack.dtype());
  const int64_t held = stack.size(0);
  return {recorder,
          {.chosen = recorder.read(chosen),
           .tokens = chosen.size(0),
           .first = 0,
           .held = held,
           .total = held + 1,
           .are_quantized = format_of(stack) != nullptr}};
}

}  // namespace

int64_t most_expert_tokens(int64_t chosen, int64_t width) {
  return std::max<int64_t>(std::min(kMostPairs, kMostTerms / width) / chosen, 1);
}

Tensor enter_experts(const Tensor& hidden, const Tensor& chosen, const Tensor& up) {
  return with_torch_errors([&] {
    Recorder recorder;
    Pairs pairs = pairs_for(recorder, hidden, chosen.size(0), chosen, up);
    Tensor out = new_tensor({chosen.numel(), up.size(1)}, {}, hidden.scalar_type(), hidden.device());
    const Expr products = pairs.project(pairs.lay_out_tokens(recorder.read(hidden), up.size(2)), up);
    recorder.write(out, pairs.in_order(products, up.size(1)));
    recorder.run();
    return out;
  });
}

Tensor leave_experts(const Tensor& active, const Tensor& chosen, const Tensor& shares, const Tensor& down) {
  return with_torch_errors([&] {
    Recorder recorder;
    Pairs pairs = pairs_for(recorder, active, chosen.numel(), chosen, down);
    Tensor out = new_tensor({chosen.size(0), down.size(1)}, {}, active.scalar_type(), active.device());
    pairs.project_and_sum(pairs.lay_out_pairs(recorder.read(active), down.size(2)), down,
                          widened(recorder.read(shares, chosen.sizes())), recorder.read(out));
    recorder.run();
    return out;
  });
}

// The weights are those of the experts from number `first` on, out of `total`. Choices of any other add nothing.
void define_expert_ops(Registry& /*ops*/) {
  auto* library = new torch::Library(torch::Library::FRAGMENT, "torchwick", std::nullopt, __FILE__, __LINE__);
  library->def(
      "experts(Tensor hidden, Tensor chosen, Tensor weights, Tensor gate_up, Tensor down, int first, int total) -> "
      "Tensor");
  library->impl("experts", torch::dispatch(c10::DispatchKey::PrivateUse1, &experts));
  library->def(
      "frozen_experts_backward(Tensor gradient, Tensor hidden, Tensor chosen, Tensor weights, Tensor gate_up, Tensor "
      "down, "
      "int first, int total) -> (Tensor, Tensor)");
  library->impl("frozen_experts_backward", torch::dispatch(c10::DispatchKey::PrivateUse1, &frozen_experts_backward));
}

}  // namespace torchwick::backend
