#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "kernels/attention/staging.h"
#include "kernels/attention/strided.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;

// Keys are few beside the queries of a group, and a causal mask gives them unequal work. Until there are this many,
// workgroups share a key's queries.
constexpr int64_t kManyKeyLines = 32768;
constexpr int64_t kQuerySplits = 4;

constexpr MatrixTiling kGradientTilings[] = {{128, 16, 2}, {64, 16}, {32, 16}, {16, 16}};

class GradientKernel {
 public:
  GradientKernel(const ir::Node& node, const MatrixShape& shape, Lowering& lowering)
      : node_(node), shape_(shape), lowering_(lowering), by_keys_(node.family == ir::Family::KeyGradient) {}

  void add() {
    const int64_t bytes = 4 * kQuerySplits * heads() * own_lines() * longest_depth();
    if (!by_keys_ || heads() * own_lines() >= kManyKeyLines ||
        bytes > lowering_.target.capabilities.max_binding_bytes) {
      return add_dispatch(node_.stores, 1);
    }
    std::vector<ir::Store> partials;
    partials.reserve(node_.stores.size());
    for (const ir::Store& store : node_.stores) {
      partials.push_back({lowering_.graph.add_temporary(ir::DType::F32, kQuerySplits * store.place->count()),
                          ir::result(0, ir::DType::F32)});
    }
    add_dispatch(partials, kQuerySplits);
    for (size_t side = 0; side < partials.size(); ++side) {
      lower_sum_of_splits(node_.stores[side], partials[side].place, lowering_, true);
    }
  }

 private:
  int64_t heads() const { return node_.dims[kBatch] * node_.dims[kHeads]; }
  int64_t query_lines() const { return node_.dims[kGroup] * node_.dims[kQueries]; }
  int64_t own_lines() const { return by_keys_ ? node_.dims[kKeys] : query_lines(); }
  int64_t longest_depth() const { return std::max(node_.dims[kDepth], node_.dims[kValueDepth]); }

  int64_t slice_of(const MatrixTiling& tiling) const {
    return round_up(ceil_div(longest_depth(), tiling.slices), std::lcm(tiling.rounds * shape_.depth, shape_.columns));
  }

  int64_t workgroup_bytes(const MatrixTiling& tiling) const {
    const auto [queries, keys] = by_keys_ ? std::pair(tiling.tile, tiling.rows) : std::pair(tiling.rows, tiling.tile);
    const int64_t line = 2 * tiling.slices * slice_of(tiling);
    const int64_t looping = staged_bytes(2 * tiling.tile, line) + staged_bytes(2 * tiling.slices * queries, 2 * keys) +
                            staged_bytes((by_keys_ ? 2 : 1) * queries, keys);
    return std::max({looping, staged_bytes(tiling.rows, line / tiling.rounds),
                     staged_bytes(2 * tiling.slices * tiling.rows, int64_t{2} * shape_.columns)});
  }

  MatrixTiling choose_tiling() const {
    const auto bytes = [&](const MatrixTiling& tiling) { return workgroup_bytes(tiling); };
    if (const auto found = first_that_fits(kGradientTilings, longest_depth(), 2, bytes, shape_, lowering_.target)) {
      return *found;
    }
    fail("the gradients of heads of {} do not fit this device's workgroups", longest_depth());
  }

  // fn name(i, quad)
  static void add_quads(Hooks& hooks, const std::string& name, const ir::Store& store) {
    const Results results = {ir::result(0, ir::DType::F32)};
    if (holds_quads(store)) return hooks.add_quad_store(name, store, results);
    hooks.add_store(name + "_one", store, results);
    hooks.add_code(fmt::format(
        "fn {0}(i: u32, quad: vec4f) {{ for (var j = 0u; j < 4u; j++) {{ {0}_one(i + j, quad[j]); }} }}\n", name));
  }

  // fn name(i) -> eight halves
  void add_halves(Hooks& hooks, const std::string& name, uint8_t input) const {
    const bool as_it_is = hooks.add_raw_packet("_" + name, node_.inputs[input], 8) == ir::DType::F16;
    hooks.add_code(
        fmt::format("fn {0}(i: u32) -> vec4u {{ let raw = raw_{0}(i); return {1}; }}\n", name,
                    as_it_is ? "raw" : fmt::format("packed_halves(decoded_{0}(raw)[0], decoded_{0}(raw)[1])", name)));
  }

  void add_inputs(Hooks& hooks) const {
    add_halves(hooks, by_keys_ ? "other_0" : "own_0", kQuery);
    add_halves(hooks, by_keys_ ? "other_1" : "own_1", kGradient);
    add_halves(hooks, by_keys_ ? "own_0" : "other_0", kKey);
    add_halves(hooks, by_keys_ ? "own_1" : "other_1", kValue);
    hooks.add_value("first_other", node_.inputs[kFirstOther]);
    hooks.add_value("end_other", node_.inputs[kEndOther]);
    hooks.add_value("scale", node_.inputs[kScale]);
    hooks.add_value("shift", node_.inputs[kShift]);
    hooks.add_value("boost", node_.inputs[kBoost]);
    hooks.add_value("balance", node_.inputs[kBalance]);
    hooks.define("MASKED", static_cast<bool>(node_.inputs[kMask]));
    add_strided_mask(hooks, node_);
  }

  void add_dispatch(const std::vector<ir::Store>& stores, int64_t splits) const {
    const MatrixTiling tiling = choose_tiling();
    const int threads = 2 * threads_of(tiling, shape_);
    const int64_t slice = slice_of(tiling);
    const int64_t blocks = ceil_div(own_lines(), tiling.rows);
    Hooks hooks(lowering_.graph, lowering_.target, {"attention_gradients", "attention_masks", "attention_staging"},
                threads);
    hooks.use_matrices(shape_);
    hooks.define("BY_KEYS", by_keys_);
    hooks.define("SIDES", 2);
    hooks.define("OUTPUTS", std::ssize(stores));
    hooks.define("GROUP", node_.dims[kGroup]);
    hooks.define("DEPTH_0", node_.dims[kDepth]);
    hooks.define("DEPTH_1", node_.dims[kValueDepth]);
    hooks.define("OWN", tiling.rows);
    define_slices(hooks, tiling, slice, shape_);
    hooks.define("TILE_MATRICES", tiling.tile / shape_.columns);
    hooks.define("TILE_STEPS", tiling.tile / shape_.depth);
    hooks.define("OUTPUT_MATRICES", ceil_div(slice / shape_.columns, by_keys_ ? 1 : 2));
    hooks.define("OWN_LOADS", ceil_div(tiling.rows * tiling.slices * slice / tiling.rounds / 8, threads));
    hooks.define("TILE_LOADS", ceil_div(tiling.tile * tiling.slices * slice / 8, threads));
    hooks.define("EIGHTHS", next_power_of_two(ceil_div(tiling.rows * tiling.tile / 8, threads)));
    for (size_t side = 0; side < stores.size(); ++side) add_quads(hooks, fmt::format("store_{}", side), stores[side]);
    hooks.write_stores();
    add_inputs(hooks);
    hooks.add_parameter("heads", heads());
    hooks.add_parameter("queries", node_.dims[kQueries]);
    hooks.add_parameter("keys", node_.dims[kKeys]);
    hooks.add_parameter("owned", heads() * own_lines());
    hooks.add_parameter("blocks", blocks);
    hooks.add_parameter("splits", splits);
    hooks.add_parameter("scale", std::bit_cast<uint32_t>(node_.scale));
    lowering_.dispatches.push_back(
        hooks.finish(by_keys_ ? "attention_to_keys" : "attention_to_queries", heads() * blocks * splits));
  }

  const ir::Node& node_;
  MatrixShape shape_;
  Lowering& lowering_;
  bool by_keys_;
};

}  // namespace

void lower_attention_gradient(const ir::Node& node, Lowering& lowering) {
  const std::optional<MatrixShape>& shape = lowering.target.capabilities.matrices;
  if (!shape || shape->f32_operands) fail("the kernels for attention's gradients need subgroup matrices of f16");
  GradientKernel(node, *shape, lowering).add();
}

}  // namespace torchwick::kernels
