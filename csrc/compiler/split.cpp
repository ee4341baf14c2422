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

// Keeps only the sources that a part of a convolution reads, once its places or taps along `axis` start at `start`.
void follow_windows(Node& part, uint8_t axis, bool cuts_taps, int64_t start) {
  namespace convolution = ir::convolution;
  convolution::Slide& slide = part.slides[axis];
  slide.padding -= start * (cuts_taps ? slide.dilation : slide.stride);
  const auto dim = static_cast<uint8_t>(convolution::kSources + axis);
  const int64_t span = (part.dims[convolution::kTaps + axis] - 1) * slide.dilation;
  const int64_t travel = (part.dims[convolution::kPlaces + axis] - 1) * slide.stride;
  const int64_t first = std::clamp<int64_t>(std::min<int64_t>(span, 0) - slide.padding, 0, part.dims[dim] - 1);
  const int64_t last = std::clamp(travel + std::max<int64_t>(span, 0) - slide.padding, first, part.dims[dim] - 1);
  slide.padding += first;
  part = narrowed(part, {dim, part.dims[dim], 1}, first, last - first + 1);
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
    if (!node.slides.empty() && crowded.empty()) crowded = overlong_sum(node);
    if (crowded.empty()) return nodes_.push_back(std::move(node));
    if (!node.slides.empty()) return halve_convolution(node, crowded, oversized);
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
    if (!best) fail_for_size(access);
    cut_up(node, *best, pieces);
  }

  // A deep convolution keeps a sum for each split of its depth. If those would not fit, this is its factor's domain.
  Dims overlong_sum(const Node& node) const {
    namespace convolution = ir::convolution;
    const Dims factor = node.input_rule(convolution::kFactor).dims;
    const int64_t depth = count_of(node, factor) / (node.dims[convolution::kGroups] * node.dims[convolution::kOutputs]);
    const int64_t splits = ceil_div(depth, kernels::kMaxMatmulDepth);
    return splits > 1 && 4 * splits * node.stores[0].place->count() > capabilities_.max_binding_bytes ? factor : Dims();
  }

  // Windows overlap, so the sources are never cut. They follow a cut of the places or of the taps.
  void halve_convolution(const Node& node, Dims dims, const Term* access) {
    namespace convolution = ir::convolution;
    const auto extent = [&](uint8_t dim) {
      if (access == nullptr) return node.dims[dim];
      return position_of(place_of(node, dims, dim) * (node.dims[dim] - 1), access->index) -
             position_of(0, access->index);
    };
    const uint8_t widest = std::ranges::max(dims, {}, extent);
    const bool slides = widest >= convolution::kSources;
    const auto axis = static_cast<uint8_t>(slides ? (widest - convolution::kSources) % convolution::kMostAxes : 0);
    uint8_t dim = widest;
    if (slides && widest < convolution::kPlaces) {
      const convolution::Slide& slide = node.slides[axis];
      const bool travels = (node.dims[convolution::kPlaces + axis] - 1) * slide.stride >=
                           (node.dims[convolution::kTaps + axis] - 1) * std::abs(slide.dilation);
      dim = (travels ? convolution::kPlaces : convolution::kTaps) + axis;
    }
    const int64_t size = node.dims[dim];
    if (size == 1 && dim == widest) fail_for_size(access);

    const int64_t half = size > 16 ? round_up(size / 2, 8) : ceil_div(size, 2);
    std::vector<Node> parts;
    for (int64_t start = 0; start < size; start += half) {
      Node& part = parts.emplace_back(narrowed(node, {dim, size, 1}, start, std::min(half, size - start)));
      if (slides) follow_windows(part, axis, dim >= convolution::kTaps, start);
    }
    if (place_of(node, node.store_rule(0).dims, dim) == 0) pass_sums_on(parts);
    for (Node& part : parts) add(std::move(part));
  }

  [[noreturn]] void fail_for_size(const Term* access) const {
    fail("one row of an operand is larger than the {} that one binding holds on this device; use smaller dimensions",
         format_bytes(access != nullptr ? limit_for(*access) : capabilities_.max_binding_bytes));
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
