#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/codegen/hooks.h"
#include "kernels/matmul/indexed.h"
#include "kernels/matmul/matvec_tiling.h"
#include "kernels/matmul/rounded_rows.h"
#include "kernels/matmul/tiles.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

// With so many weights, the tiled kernel pays for its extra dispatches from the second class of rows on.
constexpr int64_t kManyWeights = 8 * kMiB;
// With fewer, a step's exact count of rows keeps the mat-vec ahead for longer.
constexpr int64_t kMostRowsOfSmallSteps = 40;
// With more rows than these, tensor cores are faster than the mat-vec of bytes, and than that of floats.
constexpr int64_t kMostRoundedRows = 20;
constexpr int64_t kMostFloatRows = 9;
// A step knows its rows. Tiles cost it a few dispatches, which are worth so many of the mat-vec's products. Of bytes,
// the first rows cost no more than a tile's.
constexpr int64_t kMostRowsOfSteps = 256;
constexpr int64_t kMostFloatProducts = 32 * kMiB;
constexpr int64_t kMostRoundedProducts = 128 * kMiB;
constexpr int64_t kFreeRoundedRows = 12;
// From so many on, the rows of a batch often meet the same expert.
constexpr int64_t kFewestSharingPairs = 16;
// With more rows of floats, a norm is faster by itself.
constexpr int64_t kMostSummedRows = 7;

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

// One plain weight would keep quantised ones from being read in strips.
bool can_share_kernel(const ir::Node& one, const ir::Node& other, const ir::Graph& graph) {
  const auto kind_of = [&](const ir::Expr& right) {
    return std::pair(is_indexed(right), block_format_of(right, graph) != nullptr);
  };
  return kind_of(one.inputs[kRight]) == kind_of(other.inputs[kRight]);
}

bool runs_as_matvec(const ir::Node& matmul, const ir::Graph& graph, const Target& target) {
  const ir::Expr& right = matmul.inputs[kRight];
  const int64_t depth = matmul.dims[kDepth];
  if (is_indexed(right) ? is_transposed(right, depth) : !runs_along_inner(right, depth)) return false;
  if (matmul.dims[kRows] == 1 || !target.profile.threads_cooperate) return true;
  const int64_t rows = target.variants.rows.value_or(matmul.dims[kRows]);
  if (is_indexed(right)) return rows <= kRowClasses[0];
  const bool has_matrices = may_use_matrices(matmul, right, target);
  const bool rounds = can_round_rows(matmul, graph, target);
  const int64_t weights = matmul.dims[kColumns] * matmul.dims[kDepth];
  if (has_matrices && target.options.has_one_size && !target.variants.rows && matmul.dims[kBatch] == 1) {
    if (rounds) return rows <= kMostRowsOfSteps && (rows - kFreeRoundedRows) * weights <= kMostRoundedProducts;
    if (rows <= kMostRowsOfSteps && rows * weights <= kMostFloatProducts) return true;
  }
  if (rounds) return rows <= (has_matrices ? kMostRoundedRows : kRowClasses[1]);
  if (weights < kManyWeights) {
    return rows <= (target.options.has_one_size ? kMostRowsOfSmallSteps : kRowClasses[1]);
  }
  return has_matrices && target.options.exact_shapes && !target.variants.rows ? rows <= kMostFloatRows
                                                                              : rows <= kRowClasses[0];
}

// Every workgroup repeats the norm's arithmetic, which is free only while the kernel waits for memory.
bool can_sum_rows(const ir::Node& matmul, const ir::Graph& graph, const Target& target) {
  if (!runs_as_matvec(matmul, graph, target)) return target.options.exact_shapes && form_of_rows(matmul, graph, target);
  if (can_round_rows(matmul, graph, target)) return true;
  if (target.options.exact_shapes) return matmul.dims[kRows] <= kMostSummedRows;
  // One token's experts are a batch that shares its row.
  return matmul.dims[kRows] == 1 && constant_along(matmul.inputs[kLeft], 1, matmul.dims[kBatch], matmul.dims[kDepth]);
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
  add_matvec(node, choose_matvec_tiling(node, lowering), lowering);
}

void add_matvec(const ir::Node& node, const MatvecTiling& tiling, Lowering& lowering) {
  const int64_t batch = node.dims[kBatch];
  const int64_t rows = node.dims[kRows];
  const int64_t depth = node.dims[kDepth];
  const ir::Expr& row_sum = node.inputs[kRowSum];
  const auto weights = static_cast<int>(weights_of(node.stores[0]).size());
  const bool indexed = is_indexed(node.inputs[kRight]);
  const int strips = tiling.strips;
  const int packet = tiling.packet;
  const int shuffled = std::min(tiling.lanes, lowering.target.capabilities.min_subgroup_size);
  const int64_t passes = passes_for(node, tiling, lowering.target.capabilities);

  const ir::Expr rounded = tiling.rounded && !tiling.staged
                               ? prepare_rows(node, PreparedRows::Form::StripsOfBytes, lowering).values
                               : ir::Expr();

  Hooks hooks(lowering.graph, lowering.target, {"matvec"}, tiling.threads);
  // The inner dimensions of experts are those of their weights.
  hooks.fix_divisors((indexed && rows == 1) || lowering.target.options.exact_shapes);
  hooks.define("LANES", tiling.lanes);
  hooks.define("TEAMWORK", tiling.lanes > 1);
  hooks.define("SHUFFLED", shuffled);
  const int shuffles = std::countr_zero(static_cast<unsigned>(shuffled));
  hooks.define("SHUFFLES", shuffles);
  int kept = tiling.rows * tiling.columns * weights;
  for (int step = 0; step < shuffles; ++step) {
    hooks.define(fmt::format("HALF_{}", step), kept % 2 == 0 ? kept / 2 : 0);
    if (kept % 2 == 0) kept /= 2;
  }
  hooks.define("KEPT", kept);
  hooks.define("FENCE", tiling.fenced && !tiling.staged);
  hooks.define("STAGED", tiling.staged ? ceil_div(tiling.lanes * packet / 4, tiling.threads) : 0);
  hooks.define("STAGED_DEPTH", tiling.staged ? depth : 0);
  hooks.define("ONE_STEP", (tiling.staged || lowering.target.options.exact_shapes) &&
                               depth <= int64_t{tiling.unroll} * tiling.lanes * packet);
  hooks.define("ROWS", tiling.rows);
  hooks.define("COLUMNS", tiling.columns);
  hooks.define("PASSES", passes);
  hooks.define("HAS_PASSES", passes > 1);
  hooks.define("UNROLL", tiling.unroll);
  hooks.define("PACKET", packet);
  hooks.define("QUADS", ceil_div(packet, 4));
  hooks.define("WEIGHTS", weights);
  hooks.define("STORES", std::ssize(node.stores));
  hooks.define("ROW_SUM", row_sum && !rounded);
  hooks.define("ROUNDED", tiling.rounded);
  hooks.define("ROUNDED_SUM", row_sum && rounded);
  hooks.define("STRIPS", strips);
  hooks.define("INDEXED", indexed);
  hooks.define("SKIPS", indexed && !tiling.fenced && !tiling.staged && (rounded || !row_sum));
  hooks.define("HAS_EMPTY_TILES", static_cast<bool>(node.inputs[kRowIsUsed]));
  hooks.define("SINGLE_ROW", batch * rows == 1);
  hooks.define("BATCH_FIRST",
               indexed && rows == 1 && batch >= kFewestSharingPairs && lowering.target.options.exact_shapes);
  hooks.add_parameter("batch", batch);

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
    const int64_t blocks = ceil_div(columns, passes * tiling.columns_of_a_pass());
    workgroups += batch * row_blocks * blocks;
    hooks.add_parameter(fmt::format("columns_{}", s), columns);
    hooks.add_parameter(fmt::format("blocks_{}", s), blocks);
    hooks.add_parameter(fmt::format("end_{}", s), workgroups);
  }
  hooks.write_stores();

  if (rounded) {
    add_rounded_left(hooks, node, rounded);
  } else {
    const int at_once = !tiling.staged ? packet : tiling.rounded ? kStrip : 4;
    hooks.add_packet("left", node.inputs[kLeft], at_once);
    if (row_sum) hooks.add_packet("row_sum_term", row_sum, at_once);
  }
  for (size_t s = 0; s < node.stores.size(); ++s) {
    int w = 0;
    for (const int slot : weights_of(node.stores[s])) {
      add_right(hooks, fmt::format("_{}_{}", s, w++), node.inputs[slot], node, packet);
    }
  }
  const std::string name =
      fmt::format("matvec_{}x{}_lanes{}{}{}{}{}", tiling.rows, tiling.columns * weights, tiling.lanes,
                  tiling.rounded ? "_bytes"
                  : strips > 0   ? "_blocks"
                                 : "",
                  indexed ? "_indexed" : "", row_sum ? "_norm" : "", passes > 1 ? "_passes" : "");
  lowering.dispatches.push_back(hooks.finish(name, workgroups));
}

}  // namespace torchwick::kernels
