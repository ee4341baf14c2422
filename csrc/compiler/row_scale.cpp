#include "compiler/row_scale.h"

#include <algorithm>
#include <numeric>

namespace torchwick::compiler {
namespace {

using ir::Expr;
using ir::Term;

bool reads_own_row(const Expr& expr, ir::BufferId buffer, int64_t rows, int64_t length) {
  const auto reads = [&](const Term& term) { return term.is_load() && term.buffer == buffer; };
  if (!contains(expr, reads)) return true;
  if (reads(*expr)) return expr->is_direct_load() && expr->index == ir::IndexMap{ir::repeating(rows, length, 1)};

  const bool parts = expr->kind == Term::Kind::Concat;
  if (parts && (expr->index != ir::IndexMap{ir::Layout::contiguous(rows * length)} ||
                std::accumulate(expr->extents.begin(), expr->extents.end(), int64_t{0}) != length)) {
    return false;
  }
  for (size_t k = 0; k < expr->args.size(); ++k) {
    if (!reads_own_row(expr->args[k], buffer, rows, parts ? expr->extents[k] : length)) return false;
  }
  return true;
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
    if (reads_own_row(expr, load.buffer, rows, length))
      found = {definition->node, load.buffer, sum.inputs[0], store.value};
  });
  return found;
}

}  // namespace torchwick::compiler
