#include "compiler/legality.h"

#include <algorithm>
#include <utility>

#include "compiler/dataflow.h"
#include "kernels/bindings.h"
#include "kernels/rowwise/quantize.h"

namespace torchwick::compiler {
namespace {

using ir::Term;

constexpr int64_t kLargestExpression = 160;

// Whether only the thread that writes an element uses `load`, and only to read that element.
bool reads_own_element(const Term& load, const ir::Node& node, const ir::Store& store) {
  const Term& place = *store.place;
  if (!load.is_direct_load() || !place.is_direct_load() || load.index != place.index) return false;
  if (size_of(load.dtype) != size_of(place.dtype)) return false;
  const auto uses = [&](const ir::Expr& expr) {
    return contains(expr, [&](const Term& term) { return &term == &load; });
  };
  const auto in_parts = [&](const Term& term) {
    return term.kind == Term::Kind::Concat && std::ranges::any_of(term.args, uses);
  };
  // A place holds the load of its computed offset, such as a scatter's indices.
  const auto used_by = [&](const ir::Store& other) {
    if (&other == &store) return contains(store.value, in_parts) || contains(store.guard, in_parts);
    return other.place && (uses(other.value) || uses(other.guard) || std::ranges::any_of(other.place->args, uses));
  };
  return std::ranges::none_of(node.inputs, uses) && std::ranges::none_of(node.stores, used_by);
}

// A kernel orders the store after the input that its family's rules name, where both are in the same place. An append
// is at a computed place, which the pass that made it has compared.
bool is_ordered_by_kernel(const Term& load, const ir::Node& node, size_t store) {
  const std::optional<uint8_t> input = node.store_rule(store).overwrites;
  if (!input || &load != node.inputs[*input].get()) return false;
  const Term& place = *node.stores[store].place;
  return node.family == ir::Family::Attention ||
         (load.is_direct_load() && place.is_direct_load() && load.index == place.index && load.dtype == place.dtype);
}

}  // namespace

std::vector<const Term*> racing_loads(const ir::Node& node, const ir::Graph& graph, const Capabilities& capabilities) {
  std::vector<const Term*> racing;
  for (const Term* load : loads_of(node)) {
    for (size_t s = 0; s < node.stores.size(); ++s) {
      const ir::Store& store = node.stores[s];
      if (!store.place || store.place->buffer != load->buffer) continue;
      const bool apart = load->end_byte() <= store.place->first_byte() || store.place->end_byte() <= load->first_byte();
      if (apart && !kernels::has_windows(*load, graph, capabilities)) continue;
      if (!reads_own_element(*load, node, store) && !is_ordered_by_kernel(*load, node, s)) racing.push_back(load);
    }
  }
  return racing;
}

bool fits_one_dispatch(const ir::Node& node, const ir::Graph& graph, const Capabilities& capabilities) {
  if (kernels::writes_blocks(node, graph) && !kernels::can_quantize(node, graph)) return false;
  const auto small = [](const ir::Expr& expr) { return tree_size(expr) <= kLargestExpression; };
  size_t places = 0;
  for (const ir::Store& store : node.stores) {
    if (store.place) ++places;
    if (!small(store.place) || !small(store.value) || !small(store.guard)) return false;
  }
  return places == node.writes().size() && std::ranges::all_of(node.inputs, small) &&
         std::cmp_less_equal(kernels::count_bindings(node, graph, capabilities), capabilities.max_storage_buffers) &&
         racing_loads(node, graph, capabilities).empty();
}

}  // namespace torchwick::compiler
