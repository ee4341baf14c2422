#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/hooks.h"
#include "kernels/indexed.h"
#include "kernels/kernels.h"
#include "kernels/tiles.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

// With so many weights, the tiled kernel pays for its extra dispatches from the second class of rows on.
constexpr int64_t kManyWeights = 8 * kMiB;
constexpr int kLoadsInFlight = 10;
constexpr int kStrip = ir::BlockFormat::kStrip;
// Four teams take a row this long in one step, so they gain from sharing it.
constexpr int64_t kLongestStaged = 2048;

struct Tiling {
  int threads;
  int lanes;
  int rows;
  int columns;
  int unroll;
  // Whether a barrier keeps all of a step's loads ahead of its arithmetic.
  bool fenced = unroll > 1;
  // Whether the one row passes through workgroup memory. It needs the fence.
  bool staged = false;
};

Tiling choose_tiling(int64_t rows, int64_t columns, int64_t packets, int weights, const Capabilities& capabilities) {
  if (capabilities.software) return rows == 1 ? Tiling{64, 1, 1, 4 / weights, 1} : Tiling{16, 1, 4, 8 / weights, 1};
  const auto lanes_up_to = [&](int most) {
    return static_cast<int>(std::clamp<int64_t>(next_power_of_two(packets), 8, most));
  };
  if (rows > 1) return {128, lanes_up_to(32), 8, 4 / weights, 1};
  // A small matrix is bound by latency, so a team is wide enough to have all of a column in flight at once. Many short
  // columns fill the device anyway, and narrow teams spend less on adding up.
  const bool many_short = columns * weights >= 16384 && packets <= 256;
  const int lanes = lanes_up_to(many_short ? 32 : 256);
  const int columns_at_once = columns * weights >= 4096 ? 4 : 2;
  const auto unroll = static_cast<int>(std::min<int64_t>(ceil_div(packets, lanes), kLoadsInFlight / columns_at_once));
  return {std::max(lanes, 128), lanes, 1, columns_at_once / weights, unroll};
}

// Decoding makes these bound by arithmetic as much as by memory, and by the time to fetch their own code. So a thread
// takes few columns unless there are very many.
Tiling choose_strip_tiling(int64_t outputs, int64_t packets, int strips, int weights) {
  const auto lanes = static_cast<int>(std::clamp<int64_t>(next_power_of_two(packets), 8, 128));
  const int64_t products = outputs * weights;
  if (strips == 2) return {256, lanes, 1, (products < 8192 ? 2 : 4) / weights, 1, true, true};
  return {128, lanes, 1, (products < 4096 ? 2 : products < 16384 ? 4 : 8) / weights, 1, true};
}

// How many strips a thread takes at once; none unless every right operand is quantised. Two come with a staged row.
int strips_at_once(const ir::Node& node, const Lowering& lowering) {
  const auto packed_in = [&](int64_t length) {
    return node.dims[kDepth] % length == 0 &&
           std::all_of(node.inputs.begin() + kRight, node.inputs.end(), [&](const ir::Expr& right) {
             return right->is_load() && lowering.graph.buffers[right->buffer].format && is_packed(*right, length);
           });
  };
  const bool staged =
      node.dims[kRows] == 1 && node.dims[kDepth] <= kLongestStaged && !lowering.target.capabilities.software;
  if (staged && packed_in(int64_t{2} * kStrip)) return 2;
  return packed_in(kStrip) ? 1 : 0;
}

int choose_packet(const ir::Node& node, const ir::Graph& graph) {
  const int packet = packet_length(node.inputs[kRight], node.dims[kDepth], graph);
  // A packet may not run from one indexed matrix into the next.
  const bool whole = std::all_of(node.inputs.begin() + kRight, node.inputs.end(), [&](const ir::Expr& right) {
    return !is_indexed(right) || is_packed(*right, packet);
  });
  return whole ? packet : 1;
}

void add_right(Hooks& hooks, const std::string& suffix, ir::Expr right, const ir::Node& node, int packet) {
  if (is_indexed(right)) {
    const IndexedOperand indexed(right, node.dims[kBatch], node.dims[kDepth]);
    hooks.add_value("place" + suffix, indexed.place);
    hooks.add_parameter("stride" + suffix, indexed.column_stride);
    right = indexed.table;
  }
  if (packet >= kStrip) return hooks.add_raw_strips(suffix, right, packet / kStrip);
  hooks.add_raw_packet(suffix, right, packet);
}

}  // namespace

bool can_share_kernel(const ir::Node& one, const ir::Node& other) {
  return is_indexed(one.inputs[kRight]) == is_indexed(other.inputs[kRight]);
}

bool runs_as_matvec(const ir::Node& matmul, const Target& target) {
  const ir::Expr& right = matmul.inputs[kRight];
  if (!is_indexed(right) && !runs_along_inner(right, matmul.dims[kDepth])) return false;
  if (matmul.dims[kRows] == 1 || target.capabilities.software) return true;
  const int64_t rows = row_class(matmul.dims[kRows], target);
  const bool tiles_early = is_indexed(right) || matmul.dims[kColumns] * matmul.dims[kDepth] >= kManyWeights;
  return rows <= kRowClasses[tiles_early ? 0 : 1];
}

std::vector<int> weights_of(const ir::Store& store) {
  std::vector<int> slots;
  visit(store.value, [&](const ir::Term& term) {
    const bool product = term.kind == ir::Term::Kind::Result && term.slot >= kRight;
    if (product && std::ranges::find(slots, term.slot) == slots.end()) slots.push_back(term.slot);
  });
  return slots;
}

void lower_matvec(const ir::Node& node, Lowering& lowering) {
  const Capabilities& capabilities = lowering.target.capabilities;
  const int64_t batch = node.dims[kBatch];
  const int64_t rows = node.dims[kRows];
  const int64_t depth = node.dims[kDepth];
  const ir::Expr& row_sum = node.inputs[kRowSum];
  const auto weights = static_cast<int>(weights_of(node.stores[0]).size());
  const bool indexed = is_indexed(node.inputs[kRight]);
  const int strips = strips_at_once(node, lowering);
  const int packet = strips > 0 ? strips * kStrip : choose_packet(node, lowering.graph);
  // The batch may vary without a new shader, except where it is one row's choice of experts.
  const bool one_row = indexed && constant_along(node.inputs[kLeft], 1, batch, rows * depth);
  const int64_t outputs = node.dims[kColumns] * (one_row ? batch : 1);
  const Tiling tiling = strips > 0 && rows == 1 && !capabilities.software
                            ? choose_strip_tiling(outputs, depth / packet, strips, weights)
                            : choose_tiling(rows, outputs, depth / packet, weights, capabilities);
  const int shuffled = std::min(tiling.lanes, capabilities.min_subgroup_size);

  Hooks hooks(lowering.graph, lowering.target, {"matvec"}, tiling.threads);
  // The inner dimensions of experts are those of their weights.
  hooks.fix_divisors(indexed && rows == 1);
  hooks.define("LANES", tiling.lanes);
  hooks.define("TEAMWORK", tiling.lanes > 1);
  hooks.define("SHUFFLED", shuffled);
  const int shuffles = std::countr_zero(static_cast<unsigned>(shuffled));
  const int products = tiling.rows * tiling.columns * weights;
  hooks.define("SHUFFLES", shuffles);
  for (int step = 0; step < shuffles; ++step) hooks.define(fmt::format("HALF_{}", step), products >> (step + 1));
  hooks.define("KEPT", std::max(products >> shuffles, 1));
  hooks.define("FENCE", tiling.fenced);
  hooks.define("STAGED", tiling.staged ? ceil_div(tiling.lanes * packet / 4, tiling.threads) : 0);
  hooks.define("ROWS", tiling.rows);
  hooks.define("COLUMNS", tiling.columns);
  hooks.define("UNROLL", tiling.unroll);
  hooks.define("PACKET", packet);
  hooks.define("QUADS", ceil_div(packet, 4));
  hooks.define("WEIGHTS", weights);
  hooks.define("STORES", std::ssize(node.stores));
  hooks.define("ROW_SUM", static_cast<bool>(row_sum));
  hooks.define("STRIPS", strips);
  hooks.define("INDEXED", indexed);
  hooks.define("SKIPS", indexed && !tiling.fenced && !row_sum);
  hooks.define("SINGLE_ROW", batch * rows == 1);

  const int64_t row_blocks = ceil_div(rows, tiling.rows);
  hooks.add_parameter("rows", rows);
  hooks.add_parameter("row_blocks", row_blocks);
  hooks.define("ONE_ROW_BLOCK", rows == 1);
  hooks.add_parameter("depth", depth);

  int64_t workgroups = 0;
  for (size_t s = 0; s < node.stores.size(); ++s) {
    Results results;
    if (row_sum) results.push_back(ir::result(kRowSum, ir::DType::F32));
    for (const int slot : weights_of(node.stores[s])) results.push_back(ir::result(slot, ir::DType::F32));
    hooks.add_store(fmt::format("store_{}", s), node.stores[s], results);

    const int64_t columns = node.stores[s].place->count() / (batch * rows);
    const int64_t blocks = ceil_div(columns, int64_t{tiling.threads} / tiling.lanes * tiling.columns);
    workgroups += batch * row_blocks * blocks;
    hooks.add_parameter(fmt::format("columns_{}", s), columns);
    hooks.add_parameter(fmt::format("blocks_{}", s), blocks);
    hooks.add_parameter(fmt::format("end_{}", s), workgroups);
  }
  hooks.write_stores();

  hooks.add_packet("left", node.inputs[kLeft], tiling.staged ? 4 : packet);
  if (row_sum) hooks.add_packet("row_sum_term", row_sum, tiling.staged ? 4 : packet);
  for (size_t s = 0; s < node.stores.size(); ++s) {
    int w = 0;
    for (const int slot : weights_of(node.stores[s])) {
      add_right(hooks, fmt::format("_{}_{}", s, w++), node.inputs[slot], node, packet);
    }
  }
  const std::string name =
      fmt::format("matvec_{}x{}_lanes{}{}{}{}", tiling.rows, tiling.columns * weights, tiling.lanes,
                  strips > 0 ? "_blocks" : "", indexed ? "_indexed" : "", row_sum ? "_norm" : "");
  lowering.dispatches.push_back(hooks.finish(name, workgroups));
}

}  // namespace torchwick::kernels
