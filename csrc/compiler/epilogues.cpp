#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/output_norms.h"
#include "compiler/passes.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using ir::Expr;
using ir::Family;
using ir::Node;
using ir::Term;

// The definition of a buffer that only `reader` uses, each element once and all in its store's value.
std::optional<Definition> sole_use(const Dataflow& flow, const Term& load, size_t reader) {
  std::optional<Definition> definition = flow.definition(load, reader);
  if (!definition || !flow.is_private(load.buffer, reader) || !flow.can_move(definition->node, reader))
    return std::nullopt;
  if (definition->order.size() > 1 || load.count() != flow.store(*definition).place->count()) return std::nullopt;

  const Node& node = flow.node(reader);
  const auto reads = [&](const Term& term) { return term.is_load() && term.buffer == load.buffer; };
  const auto reads_otherwise = [&](const Term& term) {
    if (term.kind == Term::Kind::Concat)
      return std::ranges::any_of(term.args, [&](auto& part) { return contains(part, reads); });
    return reads(term) && (term.index != load.index || term.dtype != load.dtype || !term.args.empty());
  };
  const ir::Store& store = node.stores[0];
  if (contains(store.value, reads_otherwise) || contains(store.guard, reads) || contains(store.place, reads) ||
      std::ranges::any_of(node.inputs, [&](const Expr& input) { return contains(input, reads); })) {
    return std::nullopt;
  }
  return definition;
}

Expr replace_loads(const Expr& expr, ir::BufferId buffer, const Expr& value) {
  return rewrite(expr, [&](const Expr& term) { return term->is_load() && term->buffer == buffer ? value : term; });
}

std::optional<Node> with_epilogue(const Node& map, const Node& producer, const Definition& definition) {
  const std::optional<ir::Layout> producer_order = definition.order[0].inverse();
  if (!producer.store_rule(definition.store).takes_epilogue || !producer_order) return std::nullopt;
  const ir::Store& own = producer.stores[definition.store];
  ir::Store store = reindex(map.stores[0], {*producer_order});
  store.value = replace_loads(store.value, own.place->buffer, own.value);
  Node fused = producer;
  fused.stores[definition.store] = std::move(store);
  return fused;
}

std::optional<Node> with_second_matmul(const Node& first, const Node& second, const Definition& definition,
                                       const ir::Graph& graph, const Target& target) {
  using namespace ir::matmul;
  const auto is_single_matvec = [&](const Node& node) {
    return node.family == Family::Matmul && node.inputs.size() == kRight + 1 &&
           kernels::runs_as_matvec(node, graph, target);
  };
  if (!is_single_matvec(first) || !is_single_matvec(second) || !definition.keeps_order()) return std::nullopt;
  if (!kernels::can_share_kernel(first, second, graph) || first.dims != second.dims ||
      !same(first.inputs[kLeft], second.inputs[kLeft]))
    return std::nullopt;

  Node fused = first;
  fused.inputs.push_back(second.inputs[kRight]);
  if (!kernels::runs_as_matvec(fused, graph, target)) return std::nullopt;
  const Expr product = rewrite(second.stores[0].value, [](const Expr& term) {
    return term->kind == Term::Kind::Result ? ir::result(kRight + 1, term->dtype) : term;
  });
  fused.stores[0].value = replace_loads(first.stores[0].value, second.stores[0].place->buffer, product);
  return fused;
}

bool fuse_one(Dataflow& flow, size_t reader, const Target& target) {
  const Node& node = flow.node(reader);
  if (node.stores.size() != 1 || (node.family != Family::Map && node.family != Family::Matmul)) return false;
  if (fuse_output_norm(flow, reader, target)) return true;
  for (const Term* load : loads_of(node)) {
    const std::optional<Definition> definition = sole_use(flow, *load, reader);
    if (!definition) continue;
    const Node& producer = flow.node(definition->node);
    // What else the producer writes must be complete before the reader sees it.
    const std::vector<ir::BufferId> reads = node.reads();
    if (std::ranges::count_if(producer.writes(), [&](auto buffer) { return std::ranges::count(reads, buffer) > 0; }) >
        1)
      continue;

    std::optional<Node> fused = node.family == Family::Map
                                    ? with_epilogue(node, producer, *definition)
                                    : with_second_matmul(node, producer, *definition, flow.graph(), target);
    if (!fused || !fits_one_dispatch(*fused, flow.graph(), target.capabilities)) continue;
    flow.remove(definition->node);
    flow.replace(reader, std::move(*fused));
    return true;
  }
  return false;
}

}  // namespace

void fuse_epilogues(Dataflow& flow, const Target& target) {
  for (size_t reader = 0; reader < flow.size(); ++reader) {
    while (fuse_one(flow, reader, target)) {
    }
  }
}

}  // namespace torchwick::compiler
