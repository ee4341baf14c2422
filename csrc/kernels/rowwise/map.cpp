#include <fmt/format.h>

#include <algorithm>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

constexpr int kMapThreads = 256;

bool reads_quads(const ir::Term& term) { return term.is_load() && is_float(term.dtype) && is_packed(term, 4); }

// Neighbouring threads should write neighbouring elements, whatever the order of the output's dimensions.
ir::Store in_memory_order(const ir::Store& store) {
  const ir::Term& place = *store.place;
  if (place.index.size() > 1 || place.index[0].is_contiguous()) return store;
  const std::optional<ir::Layout> order = place.index[0].inverse();
  return order ? reindex(store, {*order}) : store;
}

}  // namespace

bool is_large_map(const ir::Node& node, const Target& target) {
  // From there on a map fills the GPU, and is bound by its index arithmetic.
  const auto is_large = [&](const ir::Store& store) { return store.place->count() >= 4 * target.profile.busy_threads; };
  return target.profile.threads_cooperate &&
         target.variants.large_maps.value_or(std::ranges::any_of(node.stores, is_large));
}

void lower_map(const ir::Node& node, Lowering& lowering, bool in_quads) {
  Hooks hooks(lowering.graph, lowering.target, {"map"}, kMapThreads);
  hooks.define("STORES", std::ssize(node.stores));
  int64_t most_units = 0;
  for (size_t s = 0; s < node.stores.size(); ++s) {
    const std::string name = fmt::format("store_{}", s);
    const ir::Store store = in_memory_order(node.stores[s]);
    const bool quads = in_quads && holds_quads(store) && contains(store.value, reads_quads);
    if (quads) hooks.add_quad_store(name, store);
    const int64_t units = quads ? store.place->count() / 4 : hooks.add_unit_store(name, store);
    hooks.define(fmt::format("STRIDE_{}", s), quads ? 4 : 1);
    hooks.add_parameter(fmt::format("units_{}", s), units);
    most_units = std::max(most_units, units);
  }
  hooks.write_stores();
  lowering.dispatches.push_back(hooks.finish("map", ceil_div(most_units, kMapThreads)));
}

}  // namespace torchwick::kernels
