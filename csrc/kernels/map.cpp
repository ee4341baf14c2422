#include <fmt/format.h>

#include <algorithm>

#include "kernels/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

constexpr int kThreads = 256;

// Neighbouring threads should write neighbouring elements, whatever the order of the output's dimensions.
ir::Store in_memory_order(const ir::Store& store) {
  const ir::Term& place = *store.place;
  if (place.index.size() > 1 || place.index[0].is_contiguous()) return store;
  const std::optional<ir::Layout> order = place.index[0].inverse();
  return order ? reindex(store, {*order}) : store;
}

}  // namespace

void lower_map(const ir::Node& node, Lowering& lowering) {
  Hooks hooks(lowering.graph, lowering.target, {"map"}, kThreads);
  hooks.define("STORES", std::ssize(node.stores));
  int64_t most_units = 0;
  for (size_t s = 0; s < node.stores.size(); ++s) {
    const int64_t units = hooks.add_unit_store(fmt::format("store_{}", s), in_memory_order(node.stores[s]));
    hooks.add_parameter(fmt::format("units_{}", s), units);
    most_units = std::max(most_units, units);
  }
  hooks.write_stores();
  lowering.dispatches.push_back(hooks.finish("map", ceil_div(most_units, kThreads)));
}

}  // namespace torchwick::kernels
