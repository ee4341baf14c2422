#include "compiler/row_scale.h"

#include <algorithm>
#include <numeric>

#include "kernels/codegen/expr_writer.h"

namespace torchwick::compiler {
namespace {

using ir::Expr;
using ir::Term;

// Where `index` takes the start of each row, counted in units of `unit`.
std::optional<ir::Layout> row_starts(const ir::IndexMap& index, const ir::Layout& rows, int64_t length, int64_t unit) {
  const ir::IndexMap starts = ir::chain({rows}, ir::chain({ir::Layout({{rows.count(), length}})}, index));
  if (starts.size() > 1 || starts[0].offset() != 0) return std::nullopt;
  std::vector<ir::Axis> axes = starts[0].axes();
  for (ir::Axis& axis : axes) axis.stride /= unit;
  return ir::Layout(std::move(axes));
}

// Whether all of a row reads one element of `buffer`, which `order` then gives. `rows` are those of `expr`'s domain.
bool reads_one_a_row(const Expr& expr, ir::BufferId buffer, const ir::Layout& rows, int64_t length,
                     std::optional<ir::Layout>& order) {
  const auto reads = [&](const Term& term) { return term.is_load() && term.buffer == buffer; };
  if (!contains(expr, reads)) return true;
  if (reads(*expr)) {
    const std::optional<ir::Layout> own = row_starts(expr->index, rows, length, 1);
    if (!own || !expr->is_direct_load() || !constant_along(expr, rows.count(), length, 1)) return false;
    if (!order) order = own;
    return order == own;
  }

  const bool parts = expr->kind == Term::Kind::Concat;
  std::optional<ir::Layout> inner_rows = rows;
  if (parts) {
    const auto keeps_rows = [&](const ir::Layout& layout) { return kernels::keeps_packets(layout, length); };
    const bool whole = std::accumulate(expr->extents.begin(), expr->extents.end(), int64_t{0}) == length;
    inner_rows = row_starts(expr->index, rows, length, length);
    if (!whole || !std::ranges::all_of(expr->index, keeps_rows) || !inner_rows || !inner_rows->inverse()) return false;
  }
  for (size_t k = 0; k < expr->args.size(); ++k) {
    if (!reads_one_a_row(expr->args[k], buffer, *inner_rows, parts ? expr->extents[k] : length, order)) return false;
  }
  return true;
}

// The elements of the rows that `order` picks.
ir::Layout whole_rows(const ir::Layout& order, int64_t length) {
  std::vector<ir::Axis> axes = order.axes();
  for (ir::Axis& axis : axes) axis.stride *= length;
  axes.push_back({length, 1});
  return ir::Layout(std::move(axes));
}

}  // namespace

std::optional<RowScale> find_row_scale(const Dataflow& flow, const Expr& expr, size_t reader, int64_t rows,
                                       int64_t length) {
  std::optional<RowScale> found;
  visit(expr, [&](const Term& load) {
    const std::optional<Definition> definition = found ? std::nullopt : flow.definition(load, reader);
    if (!definition || !flow.is_private(load.buffer, reader) || !flow.inputs_hold(definition->node, reader)) return;
    const ir::Node& sum = flow.node(definition->node);
    if (sum.family != ir::Family::Reduce || sum.combine != ir::Op::Add || !is_float(sum.inputs[0]->dtype)) return;
    const ir::Store& store = sum.stores[0];
    if (sum.dims != std::vector{rows, length} || !store.place->index[0].is_identity()) return;
    if (contains(store.value, [](const Term& term) { return !term.index.empty(); })) return;
    std::optional<ir::Layout> order;
    if (!reads_one_a_row(expr, load.buffer, ir::Layout::contiguous(rows), length, order) || !order) return;
    found = {definition->node, load.buffer, reindex(sum.inputs[0], {whole_rows(*order, length)}), store.value};
  });
  return found;
}

}  // namespace torchwick::compiler
