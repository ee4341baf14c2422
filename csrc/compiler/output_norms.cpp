#include "compiler/output_norms.h"

#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/row_scale.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using namespace ir::recurrence;
using ir::Expr;
using ir::Node;
using ir::Term;

// `expr` with the value of `store` in place of its loads. Null unless each of those loads its own element.
Expr with_stored_value(const Expr& expr, const ir::Store& store) {
  const Term& place = *store.place;
  const auto loads_it = [&](const Term& term) { return term.is_load() && term.buffer == place.buffer; };
  const auto loads_another = [&](const Term& term) {
    if (term.kind == Term::Kind::Concat) return true;
    return loads_it(term) && (!term.is_direct_load() || term.index != place.index || term.dtype != place.dtype);
  };
  if (contains(expr, loads_another)) return {};
  return rewrite(expr, [&](const Expr& term) { return loads_it(*term) ? store.value : term; });
}

std::optional<Node> with_norm(Node recurrence, ir::Store normed, const RowScale& scale) {
  const Expr of_sum = rewrite(scale.value, [](const Expr& term) {
    return term->kind == Term::Kind::Result ? ir::result(1, term->dtype) : term;
  });
  normed.value = rewrite(
      normed.value, [&](const Expr& term) { return term->is_load() && term->buffer == scale.buffer ? of_sum : term; });
  normed.value = with_stored_value(normed.value, recurrence.stores[kOutput]);
  recurrence.inputs[kOutputTerm] = with_stored_value(scale.term, recurrence.stores[kOutput]);
  if (!normed.value || !recurrence.inputs[kOutputTerm]) return std::nullopt;
  recurrence.stores[kOutput] = std::move(normed);
  return recurrence;
}

// Whether only the sum and the norm see the output, and nothing sees the state before the norm is done.
bool can_join(const Dataflow& flow, size_t recurrence, size_t sum, size_t norm) {
  const std::vector<ir::Store>& stores = flow.node(recurrence).stores;
  const ir::BufferId output = stores[kOutput].place->buffer;
  if (flow.graph().buffers[output].external || flow.readers(output) != std::vector{sum, norm}) return false;
  if (!stores[kFinalState].place) return flow.inputs_hold(recurrence, norm);
  const ir::BufferId state = stores[kFinalState].place->buffer;
  return flow.inputs_hold(recurrence, norm) && !flow.is_read_between(state, recurrence, norm + 1) &&
         !flow.is_written_between(state, recurrence, norm + 1);
}

}  // namespace

bool fuse_output_norm(Dataflow& flow, size_t reader, const kernels::Target& target) {
  const Node& map = flow.node(reader);
  if (map.family != ir::Family::Map || map.stores[0].guard || !map.stores[0].place->is_direct_load()) return false;
  for (const Term* load : loads_of(map)) {
    const std::optional<Definition> output = flow.definition(*load, reader);
    if (!output || output->store != kOutput || output->order.size() > 1) continue;
    const Node& node = flow.node(output->node);
    if (node.family != ir::Family::Recurrence || node.inputs[kOutputTerm] || !kernels::can_sum_outputs(node, target))
      continue;

    const int64_t heads = node.dims[kBatch] * node.dims[kSteps] * node.dims[kHeads];
    const std::optional<ir::Layout> own_order = output->order[0].inverse();
    if (!own_order || map.stores[0].place->count() != heads * node.dims[kValueDepth]) continue;
    const ir::Store normed = reindex(map.stores[0], {*own_order});
    const std::optional<RowScale> scale = find_row_scale(flow, normed.value, reader, heads, node.dims[kValueDepth]);
    if (!scale || !can_join(flow, output->node, scale->node, reader)) continue;
    std::optional<Node> fused = with_norm(node, normed, *scale);
    if (!fused || !fits_one_dispatch(*fused, flow.graph(), target.capabilities)) continue;
    flow.remove(output->node);
    flow.remove(scale->node);
    flow.replace(reader, std::move(*fused));
    return true;
  }
  return false;
}

}  // namespace torchwick::compiler
