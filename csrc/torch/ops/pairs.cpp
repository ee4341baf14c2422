#include "torch/ops/pairs.h"

#include "base/capabilities.h"
#include "torch/ops/gradient_scaling.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using ir::DType;
using ir::Expr;
using ir::int32;
using ir::Layout;
using ir::repeating;

constexpr int64_t kFewestGroupedTokens = 8;
constexpr int64_t kShortestTile = 32;
constexpr int64_t kMostProducts = 16 * kMiB;

// Grouping takes a dozen small dispatches, and saves reading an expert again. Quantised ones cost little to read.
bool pays_to_group(const Pairs::Choices& choices) {
  const int64_t pairs = choices.chosen->count();
  const bool share_experts = choices.are_quantized ? pairs > 3 * choices.total : 4 * pairs > 3 * choices.total;
  return choices.tokens >= kFewestGroupedTokens && share_experts;
}

// The rows of a tile: a few for the mat-vec kernel, or as many as the tiled one takes. Half of each expert's last is
// idle.
int64_t tile_rows(int64_t pairs, int64_t experts) {
  if (pairs <= 7 * experts) return pairs <= 2 * experts ? 2 : 4;
  return pairs <= 40 * experts ? kShortestTile : pairs <= 192 * experts ? 64 : 128;
}

// Each element of `table` at `places`, which are counted in rows of `width`.
Expr rows_at(const Expr& table, const Expr& places, int64_t count, int64_t width) {
  const Expr offsets = reindex(places, {repeating(count, width, 1)}) * int32(width);
  return offset_by(reindex(table, {repeating(1, count, width)}), offsets, width, table->count() - width);
}

}  // namespace

Pairs::Pairs(Recorder& recorder, const Choices& choices)
    : recorder_(recorder),
      tokens_(choices.tokens),
      count_(choices.chosen->count()),
      held_(choices.held),
      are_quantized_(choices.are_quantized) {
  const Expr checked =
      ir::apply(ir::Op::CheckIndex, {cast(choices.chosen, DType::I64), int32(0), int32(choices.total)});
  const Expr number = checked - int32(choices.first);
  experts_ = recorder.temporary(DType::I32, count_);
  recorder.store(experts_, where(less_equal(int32(0), number) & less(number, int32(held_)), number, int32(-1)));
  tile_experts_ = experts_;
  if (choices.needs_tiles || pays_to_group(choices)) assign_slots(choices.needs_tiles ? kShortestTile : 1);
}

void Pairs::assign_slots(int64_t least_tile_rows) {
  tile_rows_ = std::max(tile_rows(count_, held_), least_tile_rows);
  const int64_t tiles = std::min(count_, count_ / tile_rows_ + held_);
  const Expr takes = equal(reindex(experts_, {repeating(1, held_, count_)}), coordinate({held_, count_}, 0));
  const Expr ranks = running_sums(cast(takes, DType::I32), held_, count_);
  const Expr counts = reindex(ranks, {Layout({{held_, count_}}, count_ - 1)});
  const Expr lengths = (counts + int32(tile_rows_ - 1)) & int32(-tile_rows_);
  const Expr ends = running_sums(lengths, 1, held_);
  const Expr starts = recorder_.temporary(DType::I32, held_);
  recorder_.store(starts, ends - lengths);

  const Expr expert = maximum(experts_, int32(0));
  const Expr rank =
      offset_by(reindex(ranks, {Layout::contiguous(count_)}), expert * int32(count_), count_, (held_ - 1) * count_);
  slots_ = recorder_.temporary(DType::I32, count_);
  recorder_.store(slots_, maximum(rows_at(starts, expert, count_, 1) + rank - int32(1), int32(0)));

  const Expr is_before =
      less_equal(reindex(ends, {repeating(1, tiles, held_)}), coordinate({tiles, held_}, 0) * int32(tile_rows_));
  const Expr before = recorder_.reduce(ir::Op::Add, cast(is_before, DType::I32), tiles, held_);
  tile_experts_ = recorder_.temporary(DType::I32, tiles);
  recorder_.store(tile_experts_, where(less(before, int32(held_)), before, int32(-1)));
}

Expr Pairs::running_sums(const Expr& values, int64_t rows, int64_t length) {
  Expr sums = recorder_.temporary(DType::I32, rows * length);
  recorder_.add({.family = ir::Family::Scan,
                 .dims = {rows, length},
                 .inputs = {values},
                 .stores = {{sums, ir::result(0, DType::I32)}}});
  return sums;
}

Expr Pairs::gather(const Expr& table, const Expr& source, int64_t width) {
  const int64_t rows = tile_experts_->count() * tile_rows_;
  const Expr sources = recorder_.stored(int32(-1), rows);
  recorder_.store(rows_at(sources, slots_, count_, 1), source, less_equal(int32(0), experts_));
  is_used_ = less_equal(int32(0), sources);
  // Idle rows repeat the first: what was left in memory could be too large for tensor cores.
  const Expr dense = recorder_.stored(table, table->count());
  const Expr gathered = rows_at(dense, maximum(sources, int32(0)), rows, width);
  // A matmul with quantised weights has time to fetch its rows itself, from a table that any device can bind.
  const bool is_small = dense->count() * size_of(dense->dtype) <= Capabilities().max_binding_bytes / 2;
  return is_small && are_quantized_ && !is_backward_pass() ? gathered : recorder_.stored(gathered, rows * width);
}

Expr Pairs::lay_out_tokens(const Expr& hidden, int64_t width) {
  const int64_t chosen = count_ / tokens_;
  if (!is_grouped()) return reindex(hidden, {repeating(tokens_, chosen, width)});
  return gather(hidden, coordinate({tokens_, chosen}, 0), width);
}

Expr Pairs::lay_out_pairs(const Expr& rows, int64_t width) {
  return is_grouped() ? gather(rows, coordinate({count_}, 0), width) : rows;
}

Expr Pairs::project(const Expr& laid_out, const at::Tensor& stack) {
  const int64_t tiles = tile_experts_->count();
  const int64_t columns = stack.size(1);
  const int64_t depth = stack.size(2);
  const Expr first = recorder_.view(stack, {tiles, columns, depth}, {0, stack.stride(1), stack.stride(2)});
  const Expr which = reindex(tile_experts_, {repeating(tiles, columns * depth, 1)});
  const auto products = [&](const Expr& rows) {
    return multiply(rows, matrices(stack, first, which), {tiles, tile_rows_, columns, depth},
                    recorder_.temporary(DType::F32, tiles * tile_rows_ * columns));
  };
  if (stack.stride(2) == 1 || !pays_to_scale(stack)) return products(laid_out);
  const auto [halves, units] = scaled_to_f16(recorder_, laid_out, tiles, tile_rows_, depth);
  const int64_t count = tiles * tile_rows_ * columns;
  return recorder_.stored(products(halves) * reindex(units, {repeating(tiles * tile_rows_, columns, 1)}), count);
}

Expr Pairs::only_held(const Expr& rows, int64_t width) const {
  return where(reindex(less_equal(int32(0), experts_), {repeating(count_, width, 1)}), rows, ir::constant(0.0F));
}

Expr Pairs::in_order(const Expr& laid_out, int64_t width) const {
  return is_grouped() ? only_held(rows_at(laid_out, slots_, count_, width), width) : laid_out;
}

void Pairs::project_and_sum(const Expr& laid_out, const at::Tensor& stack, const Expr& shares, const Expr& out) {
  const int64_t chosen = count_ / tokens_;
  const int64_t width = stack.size(1);
  const int64_t inner = stack.size(2);
  if (!is_grouped()) {
    // One matmul runs over all of a token's experts, which adds them up.
    const Expr weighed = recorder_.temporary(DType::F32, count_ * inner);
    recorder_.store(weighed, widened(laid_out) * reindex(shares, {repeating(count_, inner, 1)}));
    const Expr first = recorder_.view(stack, {tokens_, width, chosen, inner}, {0, stack.stride(1), 0, 1});
    const Expr which = reindex(experts_, {Layout({{tokens_, chosen}, {width, 0}, {chosen, 1}, {inner, 0}})});
    multiply(weighed, matrices(stack, first, which), {tokens_, 1, width, chosen * inner}, out);
    return;
  }

  const Expr active = recorder_.temporary(out->dtype, tile_experts_->count() * tile_rows_ * inner);
  recorder_.store(active, laid_out);
  const Expr products = rows_at(project(active, stack), slots_, count_, width);
  const Expr terms = recorder_.temporary(DType::F32, count_ * width);
  recorder_.store(terms, only_held(products * reindex(shares, {repeating(count_, width, 1)}), width));
  const auto term = [&](int64_t choice) { return reindex(terms, {ir::narrowing(tokens_, chosen, width, choice, 1)}); };
  Expr total = term(0);
  for (int64_t choice = 1; choice < chosen; ++choice) total = total + term(choice);
  recorder_.store(out, total);
}

// One matmul takes each tile's products, and a second adds up each expert's tiles.
void Pairs::add_outer_products(const Expr& left, const Expr& right, const at::Tensor& sums) {
  const int64_t tiles = tile_experts_->count();
  const int64_t rows = tiles * tile_rows_;
  const int64_t height = sums.size(1);
  const int64_t width = sums.size(2);
  const Expr is_used = reindex(is_used_, {repeating(rows, height, 1)});
  const Expr used = recorder_.stored(where(is_used, left, ir::constant(0, left->dtype)), rows * height);
  const Expr owns = equal(reindex(tile_experts_, {repeating(1, held_, tiles)}), coordinate({held_, tiles}, 0));
  const Expr owners = recorder_.stored(cast(owns, DType::F32), held_ * tiles);
  const int64_t step = std::max<int64_t>(kMostProducts / (tiles * width), 1);
  for (int64_t start = 0; start < height; start += step) {
    const int64_t lines = std::min(step, height - start);
    const Expr by_tile = recorder_.temporary(DType::F32, tiles * lines * width);
    add_matmul(recorder_,
               transposed(reindex(used, {ir::narrowing(rows, height, 1, start, lines)}), tiles, tile_rows_, lines),
               transposed(right, tiles, tile_rows_, width), {tiles, lines, width, tile_rows_}, by_tile);
    const Expr place = recorder_.read(sums.narrow(1, start, lines));
    add_matmul(recorder_, owners, transposed(by_tile, 1, tiles, lines * width), {1, held_, lines * width, tiles}, place,
               place + matmul_product());
  }
}

Expr Pairs::matrices(const at::Tensor& stack, const Expr& first, const Expr& which) const {
  return offset_by(first, which * int32(stack.stride(0)), stack.stride(0), (held_ - 1) * stack.stride(0));
}

Expr Pairs::multiply(const Expr& left, const Expr& right, const MatmulShape& shape, const Expr& out) {
  add_matmul(recorder_, left, right, shape, out, matmul_product(), is_used_);
  return out;
}

}  // namespace torchwick::backend
