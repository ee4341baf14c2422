#include <ATen/ops/sort_meta.h>
#include <ATen/ops/topk_meta.h>

#include <cmath>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::DType;
using ir::Expr;

// Selection compares all pairs of this many keys. That suits a few long rows, as in sampling, and short ones, as in
// routing.
constexpr int64_t kMostRanked = 1024;
constexpr int64_t kMostSelected = kMostRanked / 4;
constexpr int64_t kMostLongRows = 64;
constexpr int64_t kShortRow = 512;
constexpr int64_t kMostShortRows = 16384;
// With more rows, as in a prompt's routing, fewer comparisons are worth a few more dispatches.
constexpr int64_t kMostRankedRows = 64;
// A token's routing is one workgroup, whose few more steps cost less than all pairs of more keys than these.
constexpr int64_t kMostRankedAtOnce = 128;

// The places of each row's `kept` largest keys, in order.
Expr places_by_rank(Call& call, const Expr& keys, int64_t rows, int64_t kept) {
  const int64_t length = keys->count() / rows;
  const Expr beaten = less(reindex(keys, {ir::repeating(rows * length, length, 1)}),
                           reindex(keys, {ir::repeating(rows, length, length)}));
  const Expr rank = call.reduce(ir::Op::Add, cast(beaten, DType::I32), rows * length, length);
  Expr places = call.temporary(DType::I32, rows * kept);
  call.store(at_places(places, rows, rank, length), coordinate({rows, length}, 1), less(rank, ir::int32(kept)));
  return places;
}

// The largest keys lie in the groups with the largest maxima, so each round drops all other groups.
Expr largest_keys(Call& call, const Expr& candidates, int64_t rows, int64_t length, int64_t kept,
                  bool spares_comparisons) {
  const Expr keys = call.stored(candidates, rows * length);
  // Groups of this size leave as many keys as there are groups.
  const auto balanced = static_cast<int64_t>(std::sqrt(length / kept));
  const int64_t size = std::max(ceil_div(length, kMostRanked), spares_comparisons && balanced > 2 ? balanced : 1);
  if (size == 1) return at_places(keys, rows, places_by_rank(call, keys, rows, kept), kept);

  const int64_t groups = ceil_div(length, size);
  const auto members = [&](const Expr& group, int64_t count) {
    const Expr place =
        reindex(group, {ir::repeating(rows * count, size, 1)}) * ir::int32(size) + coordinate({rows * count, size}, 1);
    const Expr key = at_places(keys, rows, minimum(place, ir::int32(length - 1)), count * size);
    return where(less(place, ir::int32(length)), key, identity_of(ir::Op::Maximum, DType::I64));
  };
  const Expr maxima = call.reduce(ir::Op::Maximum, members(coordinate({rows, groups}, 1), groups), rows * groups, size);
  const Expr left = members(places_by_rank(call, maxima, rows, kept), kept);
  return largest_keys(call, left, rows, kept * size, kept, spares_comparisons);
}

// The same columns as `first_columns`, in rising order.
Expr selected_columns(Call& call, const Rows& rows, const Expr& value, bool descending, int64_t kept) {
  const Expr order = unary(ir::Op::OrderKey, value);
  const Expr keys = call.stored(descending ? order : ~order, rows.count() * rows.length());
  Expr columns = call.temporary(DType::I32, rows.count() * kept);
  const Expr starts = ir::load(columns->buffer, DType::I32, ir::Layout({{rows.count(), kept}, {rows.length(), 0}}));
  call.add({.family = ir::Family::Select,
            .dims = {rows.count(), rows.length()},
            .inputs = {keys},
            .stores = {{offset_by(starts, ir::result(0, DType::I32), 1, kept - 1), rows.column()}},
            .kept = kept});
  return columns;
}

// The columns of the first `kept` places of each sorted row. Unless `in_order`, they may come in any order.
Expr first_columns(Call& call, const Rows& rows, const Expr& value, bool descending, int64_t kept, bool in_order) {
  const bool can_select = value->dtype != DType::I64 && rows.length() <= ir::rowwise::kMaxSelectedLength;
  if (!in_order && can_select && rows.length() > kShortRow && (kept > kMostSelected || rows.count() > kMostLongRows)) {
    return selected_columns(call, rows, value, descending, kept);
  }
  const int64_t most_rows = rows.length() <= kShortRow ? kMostShortRows : kMostLongRows;
  if (kept > kMostSelected || rows.count() > most_rows || value->dtype == DType::I64) {
    return reindex(sorted_columns(call, rows, value, descending),
                   {ir::narrowing(rows.count(), rows.length(), 1, 0, kept)});
  }
  const bool spares_comparisons =
      rows.count() > kMostRankedRows || (rows.length() > kMostRankedAtOnce && rows.length() <= kShortRow);
  const Expr keys = ranking_key(rows, value, descending);
  return column_of_key(largest_keys(call, keys, rows.count(), rows.length(), kept, spares_comparisons));
}

// Writes the first values and indices of each sorted row, as many as the outputs hold.
void write_sorted(Call& call, const Tensor& self, int64_t dim, bool descending, bool in_order = true) {
  if (call.output().numel() == 0) return;
  const Rows rows(call, self.sizes(), dim);
  const int64_t kept = call.output().numel() / rows.count();
  const Expr columns = first_columns(call, rows, rows.read(self), descending, kept, in_order);

  const Expr row_starts = reindex(rows.read(self), {ir::Layout({{rows.count(), rows.length()}, {kept, 0}})});
  const int64_t stride = self.dim() > 0 ? self.stride(dim) : 0;
  const Expr values =
      offset_by(row_starts, columns * ir::int32(stride), std::max<int64_t>(stride, 1), stride * (rows.length() - 1));
  call.store(rows.read(call.output(0)), values);
  call.store(rows.read(call.output(1)), columns);
}

}  // namespace

Expr sorted_columns(Call& call, const Rows& rows, const Expr& value, bool descending) {
  Expr keys = value->dtype == DType::I64 ? value : unary(ir::Op::OrderKey, value);
  if (descending) keys = ~keys;
  Expr columns = rows.column();
  const int64_t count = rows.count() * rows.length();
  const ir::Layout row_starts({{rows.count(), rows.length()}, {rows.length(), 0}});

  for (int64_t run = 1; run < rows.length(); run *= 2) {
    ir::Node pass{
        .family = ir::Family::Merge, .dims = {rows.count(), rows.length()}, .inputs = {keys}, .run_length = run};
    for (Expr* moved : {&keys, &columns}) {
      const Expr merged = call.temporary((*moved)->dtype, count);
      const Expr place = ir::load(merged->buffer, merged->dtype, row_starts);
      pass.stores.push_back(
          {offset_by(place, ir::result(0, DType::I32), 1, rows.length() - 1), std::exchange(*moved, merged)});
    }
    call.add(std::move(pass));
  }
  return columns;
}

void define_sorting_ops(Registry& ops) {
  ops.define("sort.stable",
             [](Call& call, const Tensor& self, std::optional<bool> stable, int64_t dim, bool descending) {
               check<structured_sort_stable>(call, self, stable, dim, descending);
               write_sorted(call, self, dim, descending);
             });
  ops.define("topk", [](Call& call, const Tensor& self, int64_t k, int64_t dim, bool largest, bool sorted) {
    check<structured_topk>(call, self, k, dim, largest, sorted);
    write_sorted(call, self, dim, largest, sorted);
  });
}

}  // namespace torchwick::backend
