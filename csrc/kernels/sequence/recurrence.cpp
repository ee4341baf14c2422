#include <algorithm>
#include <bit>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::recurrence;
using ir::DType;

// Wider teams would spend more on shuffles than on arithmetic.
constexpr int64_t kMostLanes = 8;
// A thread has more only with narrow subgroups or none. SwiftShader takes gigabytes and minutes to compile 32.
constexpr int64_t kMostUnrolledQuads = 8;
constexpr int64_t kMostStagedSteps = 16;
constexpr int kMostThreads = 1024;
constexpr int64_t kUnrolledSteps = 4;
constexpr int64_t kWidestSummedHead = 512;

// The legend of recurrence.wgsl explains these.
struct Tiling {
  int threads;
  int64_t lanes;
  int64_t quads;
  // That are staged for each step.
  int64_t vectors;
  int64_t rows = 1;
  int64_t passes = 1;
  int64_t staged = 1;

  bool loops() const { return quads > kMostUnrolledQuads; }
  int64_t width() const { return passes * rows * threads / lanes; }
  int64_t workgroup_bytes() const { return staged * (16 * vectors * (quads * lanes + 1) + 12 * width() + 16); }
};

Tiling choose_tiling(const ir::Node& node, bool sums_outputs, const Target& target) {
  const int64_t depth_quads = node.dims[kDepth] / 4;
  const int64_t lanes =
      std::min({kMostLanes, int64_t{target.capabilities.min_subgroup_size}, next_power_of_two(depth_quads)});
  // One token's heads leave most of a GPU idle, so each takes all the threads that it can. Older cards, which have no
  // tensor cores, would have too few registers for them.
  const bool is_lone = sums_outputs && target.options.has_one_size && node.dims[kBatch] * node.dims[kSteps] == 1 &&
                       lanes == kMostLanes && target.profile.matvec_sums >= 32 && target.capabilities.matrices;
  const int64_t widest = is_lone ? std::min(target.capabilities.max_workgroup_threads, kMostThreads) : 256;
  const int64_t most_threads = target.profile.threads_cooperate ? widest : 64;
  const int64_t threads = std::clamp<int64_t>(next_power_of_two(node.dims[kValueDepth] * lanes), 32, most_threads);
  Tiling tiling{.threads = static_cast<int>(threads),
                .lanes = lanes,
                .quads = ceil_div(depth_quads, lanes),
                .vectors = node.inputs[kColumnLogDecay] ? 3 : 2};

  if (sums_outputs) {
    tiling.staged = node.dims[kSteps];
    const int64_t rows_each = ceil_div(node.dims[kValueDepth], threads / lanes);
    const int64_t most_rows = tiling.loops() ? 1 : rows_each;
    tiling.rows = std::clamp<int64_t>(target.profile.query_share / (2 * tiling.quads), 1, most_rows);
    tiling.passes = ceil_div(rows_each, tiling.rows);
  } else if (node.dims[kSteps] > 1) {
    tiling.staged = kMostStagedSteps;
    while (tiling.workgroup_bytes() > target.capabilities.max_workgroup_bytes) tiling.staged /= 2;
  }
  return tiling;
}

void add_stores(Hooks& hooks, const ir::Node& node) {
  const ir::Expr own = ir::result(0, DType::F32);
  const ir::Store& output = node.stores[kOutput];
  const ir::Store& state = node.stores[kFinalState];
  const bool in_quads = state.place && holds_quads(state);
  hooks.define("OUTPUT", static_cast<bool>(output.place));
  hooks.define("FINAL_STATE", static_cast<bool>(state.place));
  hooks.define("STATE_IN_QUADS", in_quads);
  if (output.place) hooks.add_store("store_output", output, {own, ir::result(1, DType::F32)});
  if (in_quads) {
    hooks.add_quad_store("store_state", state, {own});
  } else if (state.place) {
    hooks.add_store("store_state", state, {own});
  }
  hooks.write_stores();
}

void add_inputs(Hooks& hooks, const ir::Node& node) {
  const auto or_zero = [&](Input input) { return node.inputs[input] ? node.inputs[input] : ir::constant(0.0F); };
  hooks.define("ERASES", static_cast<bool>(node.inputs[kErasure]));
  hooks.define("COLUMN_DECAYS", static_cast<bool>(node.inputs[kColumnLogDecay]));
  hooks.define("NORMALIZES", static_cast<bool>(node.inputs[kNormEpsilon]));
  hooks.define("OUTPUT_SUM", static_cast<bool>(node.inputs[kOutputTerm]));
  hooks.add_packet("initial_state", or_zero(kState), 4);
  // These may lie in one buffer, as the parts of one projection do.
  hooks.share_bindings(true);
  hooks.add_value("value", node.inputs[kValue]);
  hooks.add_packet("query", node.inputs[kQuery], 4);
  hooks.add_packet("key", node.inputs[kKey], 4);
  if (const ir::Expr& of_columns = node.inputs[kColumnLogDecay]) {
    hooks.add_packet("column_decay", ir::apply(ir::Op::Exp, {of_columns}), 4);
    hooks.add_value("decay", ir::constant(1.0F));
  } else {
    hooks.add_value("decay", ir::apply(ir::Op::Exp, {node.inputs[kLogDecay]}));
  }
  hooks.add_value("erasure", or_zero(kErasure));
  hooks.add_value("norm_epsilon", or_zero(kNormEpsilon));
  hooks.add_value("output_term", or_zero(kOutputTerm), {ir::result(0, DType::F32)});
}

}  // namespace

bool can_sum_outputs(const ir::Node& recurrence, const Target& target) {
  return recurrence.dims[kSteps] <= (target.options.has_one_size ? kFewTokens : 1) &&
         recurrence.dims[kValueDepth] <= kWidestSummedHead &&
         choose_tiling(recurrence, true, target).workgroup_bytes() <= target.capabilities.max_workgroup_bytes;
}

void lower_recurrence(const ir::Node& node, Lowering& lowering) {
  const Tiling tiling = choose_tiling(node, static_cast<bool>(node.inputs[kOutputTerm]), lowering.target);
  const bool is_step = node.dims[kSteps] == 1;
  Hooks hooks(lowering.graph, lowering.target, {"recurrence"}, tiling.threads);
  hooks.define("HEADS", node.dims[kHeads]);
  hooks.define("DEPTH", node.dims[kDepth]);
  hooks.define("VALUE_DEPTH", node.dims[kValueDepth]);
  hooks.define("LANES", tiling.lanes);
  hooks.define("SHUFFLES", std::countr_zero(static_cast<uint64_t>(tiling.lanes)));
  const bool is_long = tiling.staged % kUnrolledSteps == 0 && !node.inputs[kOutputTerm] && !tiling.loops() &&
                       lowering.target.profile.threads_cooperate;
  hooks.define("WOVEN", is_long && 2 * tiling.lanes <= lowering.target.capabilities.min_subgroup_size ? 2 : 1);
  hooks.define("UNROLL", is_long && lowering.target.profile.matvec_sums >= 32 ? kUnrolledSteps : 1);
  hooks.define("QUADS", tiling.quads);
  hooks.define("LOOPS", tiling.loops());
  hooks.define("ROWS", tiling.rows);
  hooks.define("PASSES", tiling.passes);
  hooks.define("STAGED", tiling.staged);
  // In a step, only the batch varies.
  hooks.fix_divisors(is_step || (lowering.target.options.has_one_size && node.dims[kSteps] <= kFewTokens));
  add_stores(hooks, node);
  add_inputs(hooks, node);
  hooks.add_parameter("steps", node.dims[kSteps]);
  hooks.add_parameter("scale", std::bit_cast<uint32_t>(node.scale));
  const int64_t blocks = ceil_div(node.dims[kValueDepth], tiling.width());
  lowering.dispatches.push_back(
      hooks.finish(is_step ? "recurrence_step" : "recurrence_chunk", node.dims[kBatch] * node.dims[kHeads] * blocks));
}

}  // namespace torchwick::kernels
