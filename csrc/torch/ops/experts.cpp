#include <torch/library.h>

#include "torch/errors.h"
#include "torch/ops/pointwise.h"

// The SwiGLU experts of a mixture, as indexed matrix products. A "pair" is a token with one of its chosen experts.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::int32;
using ir::Layout;
using ir::repeating;

// Below this many tokens, pairs rarely share an expert, so grouping them would save nothing.
constexpr int64_t kFewestGrouped = 8;
// These bound the temporaries, and keep the terms of the last sum within one binding.
constexpr int64_t kMostPairs = 16384;
constexpr int64_t kMostTerms = 32 * kMiB;

// The rows of a tile: as many as the mat-vec kernel takes at once, or the tiled one. Half of each expert's last is
// idle.
int64_t tile_rows(int64_t pairs, int64_t experts) {
  if (pairs <= 8 * experts) return 8;
  return pairs <= 128 * experts ? 32 : 128;
}

// Each element of `table` at `places`, which are counted in rows of `width`.
Expr rows_at(const Expr& table, const Expr& places, int64_t count, int64_t width) {
  const Expr offsets = reindex(places, {repeating(count, width, 1)}) * int32(width);
  return offset_by(reindex(table, {repeating(1, count, width)}), offsets, width, table->count() - width);
}

class Experts {
 public:
  Experts(Recorder& recorder, const Tensor& gate_up, const Tensor& down)
      : recorder_(recorder),
        gate_up_(gate_up),
        down_(down),
        held_(down.size(0)),
        width_(down.size(1)),
        inner_(down.size(2)) {}

  // Each pair reads its own expert. The last product runs over all of a token's experts, which adds them up.
  Expr one_by_one(const Expr& hidden, const Expr& experts, const Expr& weights, int64_t tokens, const Expr& out) {
    const int64_t pairs = experts->count();
    const int64_t chosen = pairs / tokens;
    const Expr active = recorder_.temporary(DType::F32, pairs * inner_);
    recorder_.store(active, activate(reindex(hidden, {repeating(tokens, chosen, width_)}), experts, 1) *
                                reindex(weights, {repeating(pairs, inner_, 1)}));

    const Expr first = recorder_.view(down_, {tokens, width_, chosen, inner_}, {0, down_.stride(1), 0, 1});
    const Expr which = reindex(experts, {Layout({{tokens, chosen}, {width_, 0}, {chosen, 1}, {inner_, 0}})});
    return multiply(active, matrices(down_, first, which), {tokens, 1, width_, chosen * inner_}, out);
  }

  // Pairs are laid out by expert, in their own order, with each expert starting a new tile.
  Expr grouped(const Expr& hidden, const Expr& experts, const Expr& weights, int64_t tokens) {
    const int64_t pairs = experts->count();
    const int64_t chosen = pairs / tokens;
    const int64_t rows = tile_rows(pairs, held_);
    const int64_t tiles = std::min(pairs, pairs / rows + held_);
    const auto [slots, tile_experts] = assign_slots(experts, rows, tiles);
    const auto for_each_column = [&](const Expr& per_pair) { return reindex(per_pair, {repeating(pairs, width_, 1)}); };
    const Expr is_held = for_each_column(less_equal(int32(0), experts));

    const Expr sources = recorder_.stored(int32(-1), tiles * rows);
    recorder_.store(rows_at(sources, slots, pairs, 1), coordinate({tokens, chosen}, 0), less_equal(int32(0), experts));
    const Expr used = less_equal(int32(0), sources);
    // Idle rows repeat the first token: what was left in memory could be too large for tensor cores.
    const Expr in_order = recorder_.stored(hidden, tokens * width_);
    const Expr gathered =
        recorder_.stored(rows_at(in_order, maximum(sources, int32(0)), tiles * rows, width_), tiles * rows * width_);
    const Expr active = recorder_.temporary(hidden->dtype, tiles * rows * inner_);
    recorder_.store(active, activate(gathered, tile_experts, rows, used));
    const Expr products = project(active, down_, tile_experts, rows, used);

    const Expr terms = recorder_.temporary(DType::F32, pairs * width_);
    const Expr weighted = rows_at(products, slots, pairs, width_) * for_each_column(weights);
    recorder_.store(terms, where(is_held, weighted, ir::constant(0.0F)));
    const auto term = [&](int64_t choice) {
      return reindex(terms, {ir::narrowing(tokens, chosen, width_, choice, 1)});
    };
    Expr total = term(0);
    for (int64_t choice = 1; choice < chosen; ++choice) total = total + term(choice);
    return total;
  }

 private:
  // Each pair's row among all the tiles' rows, and each tile's expert, which is -1 for a tile that stays empty.
  std::pair<Expr, Expr> assign_slots(const Expr& experts, int64_t rows, int64_t tiles) {
    const int64_t pairs = experts->count();
    const Expr takes = equal(reindex(experts, {repeating(1, held_, pairs)}), coordinate({held_, pairs}, 0));
    const Expr ranks = running_sums(cast(takes, DType::I32), held_, pairs);
    const Expr counts = reindex(ranks, {Layout({{held_, pairs}}, pairs - 1)});
    const Expr lengths = (counts + int32(rows - 1)) & int32(-rows);
    const Expr ends = running_sums(lengths, 1, held_);
    const Expr starts = recorder_.temporary(DType::I32, held_);
    recorder_.store(starts, ends - lengths);

    const Expr expert = maximum(experts, int32(0));
    const Expr rank =
        offset_by(reindex(ranks, {Layout::contiguous(pairs)}), expert * int32(pairs), pairs, (held_ - 1) * pairs);
    const Expr slots = recorder_.temporary(DType::I32, pairs);
    recorder_.store(slots, maximum(rows_at(starts, expert, pairs, 1) + rank - int32(1), int32(0)));

    const Expr is_before =
        less_equal(reindex(ends, {repeating(1, tiles, held_)}), coordinate({tiles, held_}, 0) * int32(rows));
    const Expr before = recorder_.reduce(ir::Op::Add, cast(is_before, DType::I32), tiles, held_);
    const Expr tile_experts = recorder_.temporary(DType::I32, tiles);
    recorder_.store(tile_experts, where(less(before, int32(held_)), before, int32(-1)));
    return {slots, tile_experts};
  }

  Expr running_sums(const Expr& values, int64_t rows, int64_t length) {
    Expr sums = recorder_.temporary(DType::I32, rows * length);
    recorder_.add({.family = ir::Family::Scan,
                   .dims = {rows, length},
                   .inputs = {values},
                   .stores = {{sums, ir::result(0, DType::I32)}}});
    return sums;
  }

  Expr activate(const Expr& input, const Expr& experts, int64_t rows, const Expr& used = {}) {
    const Expr gate = project(input, gate_up_.narrow(1, 0, inner_), experts, rows, used);
    return unary(ir::Op::Silu, gate) * project(input, gate_up_.narrow(1, inner_, inner_), experts, rows, used);
  }

  // Multiplies each `rows` rows of `input` with the matrix of their expert.
  Expr project(const Expr& input, const Tensor& stack, const Expr& experts, int64_t rows, const Expr& used) {
    const int64_t batch = experts->count();
    const int64_t columns = stack.size(1);
    const int64_t depth = stack.size(2);
    const Expr first = recorder_.view(stack, {batch, columns, depth}, {0, stack.stride(1), 1});
    const Expr which = reindex(experts, {repeating(batch, columns * depth, 1)});
    return multiply(input, matrices(stack, first, which), {batch, rows, columns, depth},
                    recorder_.temporary(DType::F32, batch * rows * columns), used);
  }

  Expr matrices(const Tensor& stack, const Expr& first, const Expr& which) const {
    return offset_by(first, which * int32(stack.stride(0)), stack.stride(0), (held_ - 1) * stack.stride(0));
  }

  Expr multiply(const Expr& left, const Expr& right, std::vector<int64_t> dims, const Expr& out,
                const Expr& used = {}) {
    recorder_.add({.family = ir::Family::Matmul,
                   .dims = std::move(dims),
                   .inputs = {left, {}, used, right},
                   .stores = {{out, cast(ir::result(ir::matmul::kRight, DType::F32), out->dtype)}}});
    return out;
  }

  Recorder& recorder_;
  const Tensor& gate_up_;
  const Tensor& down_;
  int64_t held_;
  int64_t width_;
  int64_t inner_;
};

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

Tensor experts(const Tensor& hidden, const Tensor& chosen, const Tensor& weights, const Tensor& gate_up,
               const Tensor& down, int64_t first, int64_t total) {
  check_arguments(hidden, chosen, weights, gate_up, down, first, total);
  Tensor out = new_tensor(hidden.sizes(), {}, hidden.scalar_type(), hidden.device());
  const int64_t width = hidden.size(-1);
  const int64_t per_token = chosen.size(-1);
  const int64_t all_tokens = hidden.numel() / width;
  const int64_t chunk = std::max<int64_t>(std::min(kMostPairs, kMostTerms / width) / per_token, 1);

  with_torch_errors([&] {
    Recorder recorder;
    Experts held(recorder, gate_up, down);
    for (int64_t start = 0; start < all_tokens; start += chunk) {
      const int64_t tokens = std::min(chunk, all_tokens - start);
      const auto part = [&](const Tensor& tensor) {
        return reindex(recorder.read(tensor), {Layout::contiguous(tokens * tensor.size(-1), start * tensor.size(-1))});
      };
      const Expr number =
          ir::apply(ir::Op::CheckIndex, {cast(part(chosen), DType::I64), int32(0), int32(total)}) - int32(first);
      const Expr local = recorder.temporary(DType::I32, tokens * per_token);
      recorder.store(local, where(less_equal(int32(0), number) & less(number, int32(down.size(0))), number, int32(-1)));

      if (tokens < kFewestGrouped) {
        held.one_by_one(part(hidden), local, widened(part(weights)), tokens, part(out));
      } else {
        recorder.store(part(out), held.grouped(part(hidden), local, widened(part(weights)), tokens));
      }
    }
    recorder.run();
  });
  return out;
}

}  // namespace

// The weights are those of the experts from number `first` on, out of `total`. Choices of any other add nothing.
void define_expert_ops(Registry& /*ops*/) {
  auto* library = new torch::Library(torch::Library::FRAGMENT, "torchwick", std::nullopt, __FILE__, __LINE__);
  library->def(
      "experts(Tensor hidden, Tensor chosen, Tensor weights, Tensor gate_up, Tensor down, int first, int total) -> "
      "Tensor");
  library->impl("experts", torch::dispatch(c10::DispatchKey::PrivateUse1, &experts));
}

}  // namespace torchwick::backend
