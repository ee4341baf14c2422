#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/passes.h"
#include "compiler/row_scale.h"
#include "kernels/codegen/expr_writer.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using namespace ir::matmul;
using ir::Expr;
using ir::Node;
using ir::Term;

// The kernel is repeated for each store.
constexpr size_t kMostSiblings = 4;
constexpr int64_t kFewRows = 32;

bool is_matvec(const Node& node, const ir::Graph& graph, const Target& target) {
  return node.family == ir::Family::Matmul && kernels::runs_as_matvec(node, graph, target);
}

bool are_siblings(const Node& a, const Node& b, const ir::Graph& graph) {
  return a.dims[kBatch] == b.dims[kBatch] && a.dims[kRows] == b.dims[kRows] && a.dims[kDepth] == b.dims[kDepth] &&
         same(a.inputs[kLeft], b.inputs[kLeft]) && kernels::can_share_kernel(a, b, graph) &&
         kernels::weights_of(a.stores[0]).size() == kernels::weights_of(b.stores[0]).size();
}

Node joined(Node first, const Node& second) {
  const int shift = static_cast<int>(first.inputs.size()) - kRight;
  first.inputs.insert(first.inputs.end(), second.inputs.begin() + kRight, second.inputs.end());
  ir::Store store = second.stores[0];
  store.value = rewrite(store.value, [&](const Expr& term) {
    return term->kind == Term::Kind::Result ? ir::result(term->slot + shift, term->dtype) : term;
  });
  first.stores.push_back(std::move(store));
  return first;
}

// `expr` without its one factor that is read from `buffer`, or null if it is not such a product. Roundings on the way
// go too: without the scale, the value could overflow 16 bits.
Expr without_factor(const Expr& expr, ir::BufferId buffer) {
  const auto has_factor = [&](const Expr& part) {
    return contains(part, [&](const Term& term) { return term.is_load() && term.buffer == buffer; });
  };
  if (!is_float(expr->dtype)) return {};
  if (expr->is(ir::Op::Cast)) return without_factor(expr->args[0], buffer);
  if (!expr->is(ir::Op::Mul) || has_factor(expr->args[0]) == has_factor(expr->args[1])) return {};

  Expr scaled = expr->args[has_factor(expr->args[0]) ? 0 : 1];
  const Expr& other = expr->args[has_factor(expr->args[0]) ? 1 : 0];
  while (scaled->is(ir::Op::Cast) && is_float(scaled->args[0]->dtype)) scaled = scaled->args[0];
  if (scaled->is_load()) return other;
  const Expr rest = without_factor(scaled, buffer);
  return rest ? rest * other : Expr();
}

}  // namespace

void put_few_rows_left(ir::Graph& graph, const Target& target) {
  if (!target.options.has_one_size) return;
  const auto is_computed = [&](const Expr& operand) {
    return operand->is_direct_load() && !graph.buffers[operand->buffer].external;
  };
  for (Node& node : graph.nodes) {
    if (node.family != ir::Family::Matmul || node.dims[kRows] != 1 || node.dims[kColumns] > kFewRows) continue;
    if (is_computed(node.inputs[kLeft]) || !is_computed(node.inputs[kRight])) continue;
    std::swap(node.dims[kRows], node.dims[kColumns]);
    std::swap(node.inputs[kLeft], node.inputs[kRight]);
  }
}

void merge_sibling_matvecs(Dataflow& flow, const Target& target) {
  for (size_t first = 0; first < flow.size(); ++first) {
    if (!is_matvec(flow.node(first), flow.graph(), target)) continue;
    Expr left = flow.node(first).inputs[kLeft];
    while (left->is(ir::Op::Cast)) left = left->args[0];
    if (!left->is_load()) continue;

    const std::vector<size_t> readers = flow.readers(left->buffer);
    for (const size_t second : readers) {
      const Node& node = flow.node(first);
      const Node& other = flow.node(second);
      if (second <= first || node.stores.size() == kMostSiblings || !is_matvec(other, flow.graph(), target)) continue;
      if (!are_siblings(node, other, flow.graph()) || !flow.can_move(second, first)) continue;
      Node fused = joined(node, other);
      // Weights of another format may take fewer rows.
      if (!is_matvec(fused, flow.graph(), target)) continue;
      if (!fits_one_dispatch(fused, flow.graph(), target.capabilities)) continue;
      flow.remove(second);
      flow.replace(first, std::move(fused));
    }
  }
}

void fuse_matvec_norms(Dataflow& flow, const Target& target) {
  const auto can_take_it = [&](size_t number) {
    const Node& node = flow.node(number);
    return node.family == ir::Family::Matmul && kernels::can_sum_rows(node, flow.graph(), target);
  };
  for (size_t reader = 0; reader < flow.size(); ++reader) {
    if (!can_take_it(reader)) continue;
    const Node& node = flow.node(reader);
    const Term& left = *node.inputs[kLeft];
    const int64_t depth = node.dims[kDepth];
    const std::optional<Definition> norm = flow.definition(left, reader);
    if (!norm || flow.node(norm->node).family != ir::Family::Map || !flow.inputs_hold(norm->node, reader)) continue;
    const auto keeps_rows = [&](const ir::Layout& layout) { return kernels::keeps_packets(layout, depth); };
    if (!std::ranges::all_of(norm->order, keeps_rows)) continue;

    const ir::Store& normed = flow.store(*norm);
    const std::optional<RowScale> scale =
        find_row_scale(flow, normed.value, norm->node, normed.place->count() / depth, depth);
    if (!scale || flow.graph().buffers[left.buffer].external || !flow.inputs_hold(scale->node, reader)) continue;
    if (!std::ranges::all_of(flow.readers(left.buffer), can_take_it)) continue;

    Node fused = node;
    fused.inputs[kLeft] = reindex(without_factor(normed.value, scale->buffer), norm->order);
    fused.inputs[kRowSum] = reindex(scale->term, norm->order);
    if (!fused.inputs[kLeft]) continue;
    const Expr factor = widened(rewrite(scale->value, [](const Expr& term) {
      return term->kind == Term::Kind::Result ? ir::result(kRowSum, term->dtype) : term;
    }));
    for (ir::Store& store : fused.stores) {
      store.value = rewrite(store.value,
                            [&](const Expr& term) { return term->kind == Term::Kind::Result ? term * factor : term; });
    }
    if (!fits_one_dispatch(fused, flow.graph(), target.capabilities)) continue;
    flow.replace(reader, std::move(fused));
    flow.remove_if_unused(norm->node);
    flow.remove_if_unused(scale->node);
  }
}

}  // namespace torchwick::compiler
