#include <fmt/format.h>

#include <algorithm>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

constexpr int kMapThreads = 256;

// Neighbouring threads should write neighbouring elements, whatever the order of the output's dimensions.
ir::Store in_memory_order(const ir::Store& store) {
  const ir::Term& place = *store.place;
  if (place.index.size() > 1 || place.index[0].is_contiguous()) return store;
  const std::optional<ir::Layout> order = place.index[0].inverse();
  return order ? reindex(store, {*order}) : store;
}

// The elements that a thread stores at once: 4, or 8 that fill 16 bytes, or else 1.
int run_length(const ir::Store& store, ir::DType stored) {
  const auto reads_runs = [](int length) {
    return [length](const ir::Term& term) {
      if (!term.is_load() || !is_float(term.dtype)) return false;
      return is_packed(term, length) || (term.args.empty() && has_regular_packets(term, length));
    };
  };
  if (!holds_quads(store) || !contains(store.value, reads_runs(4))) return 1;
  const auto needs_quads = [&](const ir::Term& term) {
    return (term.is_load() && is_packed(term, 4) && !is_packed(term, 8)) ||
           (reads_runs(4)(term) && !reads_runs(8)(term)) ||
           std::ranges::any_of(term.extents, [](int64_t extent) { return extent % 8 == 4; });
  };
  const bool is_narrow = size_of(stored) == 2 && is_packed(*store.place, 8) && !store.guard;
  return is_narrow && !contains(store.value, needs_quads) ? 8 : 4;
}

// A store's domain as matrices, where its main load runs along their rows.
struct Turn {
  int64_t rows;
  int64_t columns;
};

std::optional<Turn> turn_of(const ir::Store& store) {
  const ir::Term* load = main_load(store.value);
  if (load == nullptr || !load->is_direct_load() || load->index.size() > 1 || store.guard || !holds_quads(store)) {
    return std::nullopt;
  }
  const auto& axes = load->index[0].axes();
  const auto along = std::ranges::find(axes, 1, &ir::Axis::stride);
  if (along == axes.end() || axes.back().stride <= 1) return std::nullopt;
  const int64_t columns = ir::Layout({along + 1, axes.end()}).count();
  if (along->size % 4 != 0 || along->size < 16 || columns % 4 != 0) return std::nullopt;
  return Turn{along->size, columns};
}

void lower_transpose(const ir::Store& store, const Turn& turn, Lowering& lowering) {
  constexpr int64_t kBandRows = 32;
  const auto [rows, columns] = turn;
  const int64_t matrices = store.place->count() / (rows * columns);
  Hooks hooks(lowering.graph, lowering.target, {"transpose"}, kMapThreads);
  hooks.add_packet_store("store", store, 4);
  hooks.write_stores();
  hooks.share_bindings(true);
  const ir::Layout turned({{matrices, rows * columns}, {columns, 1}, {rows, columns}});
  hooks.add_packet("column_quad", reindex(value_to_encode(store, hooks.stored_type(*store.place)), {turned}), 4);
  hooks.add_parameter("matrices", matrices);
  hooks.add_parameter("rows", rows);
  hooks.add_parameter("columns", columns);
  const int64_t blocks = matrices * round_up(rows, kBandRows) * columns / 16;
  lowering.dispatches.push_back(hooks.finish("transpose", ceil_div(blocks, kMapThreads)));
}

}  // namespace

bool fills_gpu(int64_t elements, const Target& target) {
  return target.profile.threads_cooperate &&
         target.variants.large_maps.value_or(elements >= 4 * target.profile.busy_threads);
}

// From there on a map is bound by its index arithmetic.
bool is_large_map(const ir::Node& node, const Target& target) {
  return std::ranges::any_of(node.stores, [&](auto& store) { return fills_gpu(store.place->count(), target); });
}

bool maps_into_quads(const ir::Node& node) {
  return std::ranges::all_of(node.stores, [](const ir::Store& store) { return holds_quads(in_memory_order(store)); });
}

bool runs_as_transpose(const ir::Node& node, const Target& target) {
  return node.stores.size() == 1 && is_large_map(node, target) && turn_of(in_memory_order(node.stores[0]));
}

void lower_map(const ir::Node& node, Lowering& lowering, bool in_quads) {
  if (in_quads && node.stores.size() == 1) {
    const ir::Store store = in_memory_order(node.stores[0]);
    if (const std::optional<Turn> turn = turn_of(store)) return lower_transpose(store, *turn, lowering);
  }
  Hooks hooks(lowering.graph, lowering.target, {"map"}, kMapThreads);
  hooks.define("STORES", std::ssize(node.stores));
  int64_t most_units = 0;
  for (size_t s = 0; s < node.stores.size(); ++s) {
    const std::string name = fmt::format("store_{}", s);
    const ir::Store store = in_memory_order(node.stores[s]);
    const int run = in_quads ? run_length(store, hooks.stored_type(*store.place)) : 1;
    if (run > 1) hooks.add_run_store(name, store, run);
    const int64_t units = run > 1 ? store.place->count() / run : hooks.add_unit_store(name, store);
    hooks.define(fmt::format("STRIDE_{}", s), run);
    hooks.add_parameter(fmt::format("units_{}", s), units);
    most_units = std::max(most_units, units);
  }
  hooks.write_stores();
  lowering.dispatches.push_back(hooks.finish("map", ceil_div(most_units, kMapThreads)));
}

}  // namespace torchwick::kernels
