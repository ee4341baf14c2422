#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "compiler/passes.h"
#include "kernels/codegen/dispatch_builder.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using ir::Expr;
using ir::Family;
using ir::Node;
using ir::Term;
using Dims = std::span<const uint8_t>;

constexpr int64_t kMostElements = (int64_t{1} << 31) - 1;

// A part of a dimension: the dimension is seen as (any, size, inner).
struct Cut {
  uint8_t dim;
  int64_t size;
  int64_t inner;
};

template <class Visitor>
void for_each_operand(Node& node, Visitor&& visitor) {
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i]) visitor(node.inputs[i], node.input_rule(i).dims);
  }
  for (size_t s = 0; s < node.stores.size(); ++s) {
    for (Expr* expr : {&node.stores[s].place, &node.stores[s].value, &node.stores[s].guard}) {
      if (*expr) visitor(*expr, node.store_rule(s).dims);
    }
  }
}

int64_t count_of(const Node& node, Dims dims) {
  int64_t count = 1;
  for (const uint8_t dim : dims) count *= node.dims[dim];
  return count;
}

// How far apart, in the domain made of `dims`, two steps of `dim` are; zero if it is not among them.
int64_t place_of(const Node& node, Dims dims, uint8_t dim) {
  const auto found = std::ranges::find(dims, dim);
  return found == dims.end() ? 0 : count_of(node, {found + 1, dims.end()});
}

// Cutting only where every operand's own axes part keeps each piece a plain strided view.
std::vector<Cut> possible_cuts(Node& node) {
  std::vector<Cut> cuts;
  for (size_t d = 0; d < node.dims.size(); ++d) {
    const auto dim = static_cast<uint8_t>(d);
    if (std::ranges::count(node.rules().whole, dim) > 0) continue;

    std::set<int64_t> bounds = {node.dims[dim]};
    for_each_operand(node, [&](const Expr& expr, Dims dims) {
      const int64_t place = place_of(node, dims, dim);
      visit_domain(expr, [&](const Term& term) {
        if (place == 0 || term.index.empty()) return;
        int64_t bound = term.count();
        for (const ir::Axis& axis : term.index[0].axes()) {
          bound /= axis.size;
          if (bound % place == 0 && node.dims[dim] % (bound / place) == 0) bounds.insert(bound / place);
        }
      });
    });
    int64_t inner = 1;
    for (const int64_t bound : bounds) {
      if (bound == inner || bound % inner != 0) continue;
      cuts.push_back({dim, bound / inner, inner});
      inner = bound;
    }
  }
  return cuts;
}

Node narrowed(const Node& node, const Cut& cut, int64_t start, int64_t length) {
  Node piece = node;
  for_each_operand(piece, [&](Expr& expr, Dims dims) {
    const int64_t inner = place_of(node, dims, cut.dim) * cut.inner;
    if (inner == 0) return;
    expr = reindex(expr, {ir::narrowing(count_of(node, dims) / (cut.size * inner), cut.size, inner, start, length)});
  });
  piece.dims[cut.dim] = node.dims[cut.dim] / cut.size * length;
  return piece;
}

class Splitter {
 public:
  Splitter(ir::Graph& graph, const Capabilities& capabilities) : graph_(graph), capabilities_(capabilities) {}

  void add(Node node) {
    if (node.family == Family::Matmul && node.dims[ir::matmul::kDepth] > kernels::kMaxMatmulDepth) {
      const int64_t depth = node.dims[ir::matmul::kDepth];
      return cut_up(node, {ir::matmul::kDepth, depth, 1}, ceil_div(depth, kernels::kMaxMatmulDepth));
    }
    const Term* oversized = nullptr;
    Dims crowded;
    for_each_operand(node, [&](const Expr& expr, Dims dims) {
      if (oversized != nullptr) return;
      visit_domain(expr, [&](const Term& term) {
        if (term.is_load() && std::min(graph_.buffers[term.buffer].bytes, window_bytes(term)) > limit_for(term)) {
          oversized = &term;
        }
      });
      if (oversized != nullptr || count_of(node, dims) > kMostElements) crowded = dims;
    });
    if (crowded.empty()) return nodes_.push_back(std::move(node));
    split(node, crowded, oversized);
  }

  std::vector<Node> take_nodes() { return std::move(nodes_); }

 private:
  int64_t limit_for(const Term& access) const {
    return capabilities_.longest_window(graph_.buffers[access.buffer].bytes);
  }

  int64_t window_bytes(const Term& access) const {
    return kernels::window_bytes(access, graph_.buffers[access.buffer]);
  }

  // Cuts along whatever spans the most: of memory if `access` is too large for a binding, or else of the domain.
  void split(Node& node, Dims dims, const Term* access) {
    std::optional<Cut> best;
    int64_t widest = 0;
    for (const Cut& cut : possible_cuts(node)) {
      int64_t step = place_of(node, dims, cut.dim) * cut.inner;
      if (access != nullptr) step = position_of(step, access->index) - position_of(0, access->index);
      if (step * (cut.size - 1) <= widest) continue;
      widest = step * (cut.size - 1);
      best = cut;
    }
    const int64_t limit = access != nullptr ? limit_for(*access) : capabilities_.max_binding_bytes;
    const int64_t pieces = access != nullptr ? ceil_div(window_bytes(*access), limit - limit / 64)
                                             : ceil_div(count_of(node, dims), kMostElements);
    const bool takes_windows = node.family == Family::Map || node.family == Family::Matmul;
    if (access != nullptr && takes_windows && access->reach > widest) return cut_reach(node, *access, pieces);
    if (!best) {
      fail("one row of an operand is larger than the {} that one binding holds on this device; use smaller dimensions",
           format_bytes(limit));
    }
    cut_up(node, *best, pieces);
  }

  void cut_up(const Node& node, const Cut& cut, int64_t pieces) {
    int64_t length = ceil_div(cut.size, pieces);
    // Keeps 16-byte loads possible.
    if (length > 512) length = round_up(length, 64);

    std::vector<Node> parts;
    for (int64_t start = 0; start < cut.size; start += length) {
      parts.push_back(narrowed(node, cut, start, std::min(length, cut.size - start)));
    }
    if (node.rules().summed == cut.dim) pass_sums_on(parts);
    for (Node& part : parts) add(std::move(part));
  }

  // Makes each part add to the sum of those before it, and leaves the node's own store to the last.
  void pass_sums_on(std::vector<Node>& parts) {
    Node& last = parts.back();
    const Expr own =
        ir::result(last.family == Family::Matmul ? ir::matmul::kRight : 0, compute_type(last.inputs[0]->dtype));
    const Expr partial = graph_.add_temporary(own->dtype, last.stores[0].place->count());
    Expr total = own;
    for (Node& part : std::span(parts).first(parts.size() - 1)) {
      part.stores[0] = {partial, std::exchange(total, ir::apply(last.combine, {partial, own}))};
    }
    Expr& value = last.stores[0].value;
    value = rewrite(value, [&](const Expr& term) { return term->kind == Term::Kind::Result ? total : term; });
  }

  // Work on a large table runs once for each window of it: a gather or scatter on the elements that fall inside, and a
  // matmul with the matrices that do.
  void cut_reach(const Node& node, const Term& access, int64_t pieces) {
    const bool matmul = node.family == Family::Matmul;
    const int64_t length = round_up(ceil_div(access.reach + 1, pieces), access.step);
    std::vector<Node> parts;
    for (int64_t start = 0; start <= access.reach; start += length) {
      Term windowed = access;
      windowed.reach = std::min(length - access.step, access.reach - start);
      const ir::Layout& layout = access.index.back();
      windowed.index.back() = ir::Layout(layout.axes(), layout.offset() + start);
      const Expr offset = access.args[0] - ir::int32(start);
      const Expr inside = less_equal(ir::int32(0), offset) & less_equal(offset, ir::int32(windowed.reach));
      windowed.args = {matmul ? where(inside, offset, ir::int32(-1)) : offset};
      const Expr moved(std::move(windowed));

      Node& part = parts.emplace_back(node);
      ir::Store& store = part.stores[0];
      const auto move = [&](const Expr& expr) { return expr.get() == &access ? moved : expr; };
      if (matmul) {
        part.inputs[ir::matmul::kRight] = moved;
      } else {
        store = {move(store.place), rewrite(store.value, move), store.guard ? store.guard & inside : inside};
      }
    }
    if (matmul) pass_sums_on(parts);
    for (Node& part : parts) add(std::move(part));
  }

  ir::Graph& graph_;
  const Capabilities& capabilities_;
  std::vector<Node> nodes_;
};

}  // namespace

void split_oversized(ir::Graph& graph, const Target& target) {
  Splitter splitter(graph, target.capabilities);
  for (Node& node : graph.nodes) splitter.add(std::move(node));
  graph.nodes = splitter.take_nodes();
}

}  // namespace torchwick::compiler
