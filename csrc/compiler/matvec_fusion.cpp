#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/passes.h"
#include "compiler/row_scale.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using namespace ir::matmul;
using ir::Expr;
using ir::Node;
using ir::Term;

// The kernel is repeated for each store.
constexpr size_t kMostSiblings = 4;

bool is_matvec(const Node& node, const Target& target) {
  return node.family == ir::Family::Matmul && kernels::runs_as_matvec(node, target);
}

// One token's experts are a batch that shares its row.
bool reads_one_row(const Node& node, const Target& target) {
  return is_matvec(node, target) && node.dims[kRows] == 1 &&
         constant_along(node.inputs[kLeft], 1, node.dims[kBatch], node.dims[kDepth]);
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

void merge_sibling_matvecs(Dataflow& flow, const Target& target) {
  for (size_t first = 0; first < flow.size(); ++first) {
    if (!is_matvec(flow.node(first), target)) continue;
    Expr left = flow.node(first).inputs[kLeft];
    while (left->is(ir::Op::Cast)) left = left->args[0];
    if (!left->is_load()) continue;

    const std::vector<size_t> readers = flow.readers(left->buffer);
    for (const size_t second : readers) {
      const Node& node = flow.node(first);
      const Node& other = flow.node(second);
      if (second <= first || node.stores.size() == kMostSiblings || !is_matvec(other, target)) continue;
      if (!are_siblings(node, other, flow.graph()) || !flow.can_move(second, first)) continue;
      Node fused = joined(node, other);
      if (!fits_one_dispatch(fused, flow.graph(), target.capabilities)) continue;
      flow.remove(second);
      flow.replace(first, std::move(fused));
    }
  }
}

// Every workgroup repeats the norm's arithmetic, which is free only while the kernel waits for memory: with one row.
void fuse_matvec_norms(Dataflow& flow, const Target& target) {
  for (size_t reader = 0; reader < flow.size(); ++reader) {
    const Node& node = flow.node(reader);
    if (!reads_one_row(node, target)) continue;
    const Expr row = reindex(node.inputs[kLeft], {ir::Layout::contiguous(node.dims[kDepth])});
    const Term& left = *row;
    const std::optional<Definition> norm = flow.definition(left, reader);
    if (!norm || flow.node(norm->node).family != ir::Family::Map || !flow.inputs_hold(norm->node, reader)) continue;

    const Expr normed = reindex(flow.store(*norm).value, norm->order);
    const std::optional<RowScale> scale = find_row_scale(flow, normed, norm->node, 1, node.dims[kDepth]);
    if (!scale || flow.graph().buffers[left.buffer].external || !flow.inputs_hold(scale->node, reader)) continue;
    const auto can_take_it = [&](size_t other) { return reads_one_row(flow.node(other), target); };
    if (!std::ranges::all_of(flow.readers(left.buffer), can_take_it)) continue;

    Node fused = node;
    const ir::IndexMap in_each_batch = {ir::repeating(1, node.dims[kBatch], node.dims[kDepth])};
    fused.inputs[kLeft] = reindex(without_factor(normed, scale->buffer), in_each_batch);
    fused.inputs[kRowSum] = reindex(scale->term, in_each_batch);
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
