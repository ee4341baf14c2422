#include "kernels/matmul/matvec_tiling.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/codegen/expr_writer.h"
#include "kernels/matmul/rounded_rows.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;
using Tiling = MatvecTiling;

constexpr int kLoadsInFlight = 10;
// Four teams take a row this long in one step, so they gain from sharing it.
constexpr int64_t kLongestStaged = 2048;
// Smaller matmuls take about as long as an empty dispatch, however they are tiled.
constexpr int64_t kFewestTimedWeights = 256 * kKiB;
// A trial reads its way through this much memory, so that little of it comes from a cache.
constexpr int64_t kTimedBytes = 64 * kMiB;
constexpr int64_t kMostTimedDispatches = 32;

// One row of fewer weights waits for memory's latency, and rounding it would only add to that.
constexpr int64_t kFewestRoundedWeights = 2 * kMiB;
// A matmul with no more outputs, such as a router, needs many workgroups more than it needs shared loads.
constexpr int64_t kFewOutputs = 4096;
// Fewer products of bytes fill a GPU only if each thread takes few.
constexpr int64_t kFewProducts = 128 * kMiB;
// The most rows that a tile of one expert's tokens has in this kernel.
constexpr int kExpertRows = 4;
// Teams of a subgroup fill a GPU only with more columns than these.
constexpr int64_t kSomeColumns = 2048;
// With no more, most of it idles.
constexpr int64_t kFewColumns = 512;
// With rows this short and so many sums, even teams of 16 fill it.
constexpr int64_t kShortDepth = 1024;
constexpr int64_t kManySums = 64 * kKiB;

// Quantised weights of so many bytes fit a thread's registers while it waits for them.
constexpr int64_t kBytesInFlight = 190;
constexpr int kLongestUnroll = 5;
// A longer row keeps a team's loads in flight with one column.
constexpr int64_t kMostPacketsInPairs = 96;

// What a tiling depends on.
struct Matmul {
  int64_t batch;
  int64_t rows;
  // Of all stores, and of all batches if their number is fixed.
  int64_t columns;
  int64_t depth;
  int weights;
  bool is_indexed;
  // Of kRoundedPacket weights, in the widest of their block formats.
  int64_t packet_bytes;
};

bool has_many_registers(const Profile& profile) { return profile.matvec_sums >= 32; }

int lanes_for(int64_t packets, int64_t most) {
  return static_cast<int>(std::clamp<int64_t>(next_power_of_two(packets), 8, most));
}

// With exact shapes, the rows are cut into equal blocks. Otherwise one shader serves every count.
int rows_of_a_team(int64_t rows, int most, const Target& target) {
  return target.options.exact_shapes ? static_cast<int>(ceil_div(rows, ceil_div(rows, most))) : most;
}

Tiling software_tiling(const Matmul& matmul) {
  if (matmul.rows == 1) return {.threads = 64, .lanes = 1, .columns = 4 / matmul.weights};
  return {.threads = 16, .lanes = 1, .rows = 4, .columns = 8 / matmul.weights};
}

// The most lanes for several rows of floats. Adding up a team's sums costs as much as a step along the depth, so teams
// are only as wide as it takes to fill the GPU, or to keep a long row's steps few.
int64_t widest_team(const Matmul& matmul, const Target& target) {
  if (!target.options.exact_shapes) return 32;
  const int64_t sums = matmul.rows * matmul.columns * matmul.weights;
  if (matmul.depth <= kShortDepth && sums >= kManySums) return 16;
  return matmul.is_indexed || (matmul.rows > 16 && matmul.columns > kSomeColumns) ? 32 : 128;
}

Tiling several_rows_tiling(const Matmul& matmul, int64_t packets, const Target& target) {
  // A fence would keep an expert's empty tiles from being skipped.
  const bool fills_teams = target.options.exact_shapes && !matmul.is_indexed;
  if (fills_teams && matmul.rows * matmul.columns <= kFewOutputs) {
    const int lanes = lanes_for(packets, 256);
    return {.threads = std::max(lanes, 128), .lanes = lanes, .rows = 2, .columns = 2 / matmul.weights, .fenced = true};
  }
  const int columns = has_many_registers(target.profile) ? 4 : 2;
  const int rows = target.profile.matvec_sums / columns;
  return {.threads = matmul.is_indexed && target.options.exact_shapes ? 256 : 128,
          .lanes = lanes_for(packets, widest_team(matmul, target)),
          .rows = rows_of_a_team(matmul.rows, matmul.is_indexed ? std::min(rows, kExpertRows) : rows, target),
          .columns = columns / matmul.weights,
          .fenced = fills_teams};
}

// The loop's last iteration runs all of its steps, even those past the end of the row.
int unroll_for(int64_t steps, int64_t most) {
  int best = 2;
  for (int unroll = 3; unroll <= std::min<int64_t>(most, kLongestUnroll); ++unroll) {
    if (round_up(steps, unroll) <= round_up(steps, best)) best = unroll;
  }
  return best;
}

// Each workgroup rounds the rows for itself, which saves a dispatch. Narrow teams give it many columns for that work.
Tiling staged_bytes_tiling(const Matmul& matmul, int64_t packets, const Target& target) {
  const int64_t sums = matmul.columns * matmul.weights;
  const int lanes = lanes_for(packets, matmul.is_indexed && sums >= 16384 ? 16 : sums >= 4096 ? 32 : 64);
  Tiling tiling{.threads = 256,
                .lanes = lanes,
                .rows = static_cast<int>(matmul.rows),
                .columns = 2 / matmul.weights,
                .staged = true};
  if (!has_many_registers(target.profile)) return tiling;
  if (packets >= int64_t{4} * lanes && packets > 64) tiling.unroll = 2;
  const int most_threads = target.capabilities.max_workgroup_threads;
  if (matmul.is_indexed || matmul.batch * matmul.rows > 1 || most_threads < 512) return tiling;

  // So few columns wait for nothing but the latency of their one long row.
  if (sums <= kFewColumns && packets > 256 && matmul.weights == 1) {
    return {.threads = most_threads < 1024 ? 512 : 1024, .lanes = 256, .columns = 1, .unroll = 2, .staged = true};
  }
  if (sums <= kSomeColumns) return tiling;
  if (packets > kMostPacketsInPairs) {
    tiling.threads = 512;
    tiling.lanes = 32;
    tiling.columns = 1;
  }
  // AMD's GPUs spill with longer steps, and those without tensor cores may be AMD's.
  const std::optional<MatrixShape>& matrices = target.capabilities.matrices;
  const int64_t bytes = matrices && !matrices->sets_subgroup_size ? kBytesInFlight : 0;
  const int64_t most = bytes / (matmul.packet_bytes * tiling.columns * matmul.weights);
  if (const int64_t steps = ceil_div(packets, tiling.lanes); steps > 2) tiling.unroll = unroll_for(steps, most);
  // What a GPU holds at once, by the proportions of an H100.
  const int64_t resident = 33 * target.profile.busy_threads / 16 / tiling.threads;
  if (matmul.columns >= 2 * resident * tiling.columns_of_a_pass()) tiling.most_workgroups = resident;
  return tiling;
}

// Matmuls of bytes are fastest with few registers, and so with many threads at once.
Tiling bytes_tiling(const Matmul& matmul, int64_t packets, const Target& target) {
  const int64_t staged = matmul.rows * matmul.depth;
  // It takes a byte and a half for each element, and the teams' sums need some room too.
  if (matmul.rows <= 2 && staged <= (matmul.rows == 1 ? 12288 : 8192) &&
      2 * staged <= target.capabilities.max_workgroup_bytes) {
    return staged_bytes_tiling(matmul, packets, target);
  }
  const int64_t sums = matmul.columns * matmul.weights;
  if (!matmul.is_indexed && matmul.rows > 20 && matmul.rows * sums * matmul.depth < kFewProducts) {
    return {.threads = 128,
            .lanes = lanes_for(packets / 2, 128),
            .rows = rows_of_a_team(matmul.rows, 4, target),
            .columns = 2 / matmul.weights,
            .fenced = true};
  }
  // Many blocks of rows fill the GPU anyway, so a thread takes more columns for each load of a row.
  const bool is_long =
      (matmul.rows > 20 || (matmul.is_indexed && matmul.rows > 1)) && has_many_registers(target.profile);
  const int64_t widest = matmul.is_indexed || sums >= 6144 || is_long ? 32 : sums >= 4096 ? 64 : 128;
  return {.threads = is_long && !matmul.is_indexed ? 256 : 128,
          .lanes = lanes_for(packets / 2, widest),
          .rows = rows_of_a_team(matmul.rows, target.profile.matvec_sums / (is_long ? 4 : 3), target),
          .columns = (is_long ? 4 : 2) / matmul.weights,
          .fenced = !matmul.is_indexed};
}

Tiling one_row_tiling(int64_t columns, int64_t packets, int weights) {
  // A small matrix is bound by latency, so a team is wide enough to have all of a column in flight at once. Many short
  // columns fill the device anyway, and narrow teams spend less on adding up.
  const bool many_short = columns * weights >= 16384 && packets <= 256;
  const int lanes = lanes_for(packets, many_short ? 32 : 256);
  const int columns_at_once = columns * weights >= 4096 ? 4 : 2;
  const auto unroll = static_cast<int>(std::min<int64_t>(ceil_div(packets, lanes), kLoadsInFlight / columns_at_once));
  return {.threads = std::max(lanes, 128), .lanes = lanes, .columns = columns_at_once / weights, .unroll = unroll};
}

// Decoding makes these bound by arithmetic as much as by memory, and by the time to fetch their own code. So a thread
// takes few columns unless there are very many.
Tiling one_row_strip_tiling(int64_t outputs, int64_t packets, int strips, int weights, const Profile& profile) {
  int lanes = lanes_for(packets, 128);
  // Lanes past the end of a row work as hard as the others. Half as many pay where they save an eighth of the work.
  if (packets > lanes && 8 * round_up(packets, lanes / 2) <= 7 * round_up(packets, lanes)) lanes /= 2;
  const int64_t products = outputs * weights;
  if (strips == 2) {
    return {.threads = 256, .lanes = lanes, .columns = (products < 8192 ? 2 : 4) / weights, .staged = true};
  }
  const int sums = products < 4096 ? 2 : products < 16384 ? 4 : profile.strip_sums;
  return {.threads = 128, .lanes = lanes, .columns = sums / weights, .fenced = true};
}

// How many strips a thread takes at once; none unless every right operand is quantised. Two come with a staged row.
int strips_at_once(const ir::Node& node, const Lowering& lowering) {
  const auto packed_in = [&](int64_t length) {
    return node.dims[kDepth] % length == 0 &&
           std::all_of(node.inputs.begin() + kRight, node.inputs.end(),
                       [&](const ir::Expr& right) { return is_quantized_in_runs(right, length, lowering.graph); });
  };
  const bool staged =
      node.dims[kRows] == 1 && node.dims[kDepth] <= kLongestStaged && lowering.target.profile.threads_cooperate;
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

// The batch may vary without a new shader, except with exact shapes, and where it is one row's choice of experts.
bool has_fixed_batch(const ir::Node& node, const Target& target) {
  const int64_t row_block = node.dims[kRows] * node.dims[kDepth];
  return is_indexed(node.inputs[kRight]) &&
         (target.options.exact_shapes || constant_along(node.inputs[kLeft], 1, node.dims[kBatch], row_block));
}

Matmul matmul_of(const ir::Node& node, const ir::Graph& graph, const Target& target) {
  int64_t outputs = 0;
  for (const ir::Store& store : node.stores) outputs += store.place->count();
  int64_t packet_bytes = 1;
  for (const ir::Expr& right : std::span(node.inputs).subspan(kRight)) {
    if (const ir::BlockFormat* format = block_format_of(right, graph)) {
      packet_bytes = std::max(packet_bytes, format->group_bytes() * kRoundedPacket / format->group_elements());
    }
  }
  return {.batch = node.dims[kBatch],
          .rows = node.dims[kRows] == 1 ? 1 : target.variants.rows.value_or(node.dims[kRows]),
          .columns = outputs / node.dims[kRows] / (has_fixed_batch(node, target) ? 1 : node.dims[kBatch]),
          .depth = node.dims[kDepth],
          .weights = static_cast<int>(weights_of(node.stores[0]).size()),
          .is_indexed = is_indexed(node.inputs[kRight]),
          .packet_bytes = packet_bytes};
}

// Each pass leaves its sums in workgroup memory: those of every subgroup, or without subgroups, of every thread.
int64_t passes_that_fit(const ir::Node& node, const Tiling& tiling, const Capabilities& capabilities) {
  const int64_t products = tiling.columns * std::ssize(weights_of(node.stores[0]));
  const int64_t sums = tiling.rows * (products + (node.inputs[kRowSum] ? 1 : 0));
  const int64_t staged = tiling.rounded && tiling.staged ? 3 * tiling.rows * node.dims[kDepth] / 2 : 0;
  const int64_t parts = tiling.threads / std::min(tiling.lanes, capabilities.min_subgroup_size);
  return (capabilities.max_workgroup_bytes - staged) / (4 * sums * parts);
}

Tiling usual_tiling(const ir::Node& node, const Lowering& lowering) {
  const Target& target = lowering.target;
  const Matmul matmul = matmul_of(node, lowering.graph, target);
  const bool rounded = rounds_rows(node, lowering.graph, target);
  const int strips = rounded ? kRoundedPacket / kStrip : strips_at_once(node, lowering);
  const int packet = strips > 0 ? strips * kStrip : choose_packet(node, lowering.graph);
  const int64_t packets = matmul.depth / packet;
  const int64_t first_columns = node.dims[kColumns] * (has_fixed_batch(node, target) ? node.dims[kBatch] : 1);

  Tiling tiling = [&] {
    if (!target.profile.threads_cooperate) return software_tiling(matmul);
    if (rounded) return bytes_tiling(matmul, packets, target);
    if (matmul.rows > 1) return several_rows_tiling(matmul, packets, target);
    if (strips > 0) return one_row_strip_tiling(first_columns, packets, strips, matmul.weights, target.profile);
    return one_row_tiling(first_columns, packets, matmul.weights);
  }();
  tiling.packet = packet;
  tiling.strips = strips;
  tiling.rounded = rounded;

  while (passes_that_fit(node, tiling, target.capabilities) == 0) {
    tiling.threads /= 2;
    tiling.lanes = std::min(tiling.lanes, tiling.threads);
  }
  return tiling;
}

// The lanes alone decide the order of a sum, so these all give the same bits.
std::vector<Tiling> candidates_beside(const Tiling& usual, int weights, const Profile& profile) {
  std::vector<Tiling> tilings = {usual};
  if (usual.columns > 1) tilings.emplace_back(usual).columns /= 2;
  if (2 * usual.columns * weights <= profile.strip_sums) tilings.emplace_back(usual).columns *= 2;
  if (usual.unroll > 1) tilings.emplace_back(usual).unroll /= 2;
  // Long workgroups may leave a GPU of another size half idle in the end.
  if (usual.most_workgroups) tilings.emplace_back(usual).most_workgroups.reset();
  return tilings;
}

// Bare matmuls of one row with weights like those of `right`. The arguments are the row, the weights and the results.
Trials matvec_trials(const ir::Term& right, int64_t columns, int64_t depth, int weights,
                     std::span<const Tiling> tilings, const Lowering& lowering) {
  const ir::BlockFormat* format = lowering.graph.buffers[right.buffer].format;
  const auto bytes_for = [&](int64_t count) {
    return format ? format->bytes_for(count) : count * size_of(right.dtype);
  };
  const int64_t room = std::min(kTimedBytes, lowering.target.capabilities.max_binding_bytes);
  columns = std::clamp<int64_t>(room / bytes_for(weights * depth), 1, columns);
  const int64_t size = columns * depth;
  const int64_t dispatches = std::clamp<int64_t>(room / bytes_for(weights * size), 1, kMostTimedDispatches);

  Trials trials{{4 * depth, bytes_for(dispatches * weights * size), 4 * columns}, {}};
  ir::Graph graph;
  const auto floats = [&](int64_t count) {
    return ir::load(graph.add_buffer(4 * count, true), ir::DType::F32, ir::Layout::contiguous(count));
  };
  ir::Node node{.family = ir::Family::Matmul, .dims = {1, 1, columns, depth}, .inputs = {floats(depth), {}, {}}};
  const ir::BufferId matrices = graph.add_buffer(trials.argument_bytes[1], true, format);
  const ir::Expr product = ir::result(kRight, ir::DType::F32);
  node.stores = {{floats(columns), weights == 1 ? product : product * ir::result(kRight + 1, ir::DType::F32)}};

  for (const Tiling& tiling : tilings) {
    Lowering trial{graph, lowering.target};
    for (int64_t matrix = 0; matrix < dispatches * weights;) {
      node.inputs.resize(kRight);
      for (int w = 0; w < weights; ++w) {
        node.inputs.push_back(ir::load(matrices, right.dtype, ir::Layout::contiguous(size, matrix++ * size)));
      }
      add_matvec(node, tiling, trial);
    }
    trials.plans.push_back({.argument_count = 3, .scratch_bytes = {}, .dispatches = std::move(trial.dispatches)});
  }
  return trials;
}

}  // namespace

bool rounds_rows(const ir::Node& node, const ir::Graph& graph, const Target& target) {
  if (!can_round_rows(node, graph, target)) return false;
  const Matmul matmul = matmul_of(node, graph, target);
  return matmul.rows > 1 || matmul.columns * matmul.weights * matmul.depth >= kFewestRoundedWeights;
}

int64_t passes_for(const ir::Node& node, const MatvecTiling& tiling, const Capabilities& capabilities) {
  if (!tiling.most_workgroups) return 1;
  int64_t workgroups = 0;
  for (const ir::Store& store : node.stores) {
    workgroups += ceil_div(store.place->count() / node.dims[kRows], tiling.columns_of_a_pass());
  }
  return std::min(ceil_div(workgroups, *tiling.most_workgroups), passes_that_fit(node, tiling, capabilities));
}

MatvecTiling choose_matvec_tiling(const ir::Node& node, const Lowering& lowering) {
  const Target& target = lowering.target;
  const ir::Expr& right = node.inputs[kRight];
  const Tiling usual = usual_tiling(node, lowering);
  const Matmul matmul = matmul_of(node, lowering.graph, target);
  const int64_t outputs = matmul.columns;
  const int64_t depth = matmul.depth;
  const int weights = matmul.weights;
  const bool one_row = matmul.rows == 1 && constant_along(node.inputs[kLeft], 1, node.dims[kBatch], depth) &&
                       (node.dims[kBatch] == 1 || matmul.is_indexed);
  const bool decodes = one_row && right->is_load() && usual.packet > 1 && (usual.staged || !usual.rounded);
  if (!decodes || outputs * depth < kFewestTimedWeights || target.profile.timed_outputs == 0) return usual;

  const ir::BlockFormat* format = block_format_of(right, lowering.graph);
  const std::vector<Tiling> tilings = candidates_beside(usual, weights, target.profile);
  return tilings[target.best_of({
      .name = fmt::format("matvec-{}x{}x{}-{}-from-{}x{}x{}{}", weights, outputs, depth,
                          format ? format->name : name_of(right->dtype), usual.lanes, usual.columns, usual.packet,
                          usual.rounded ? "-bytes" : ""),
      .count = tilings.size(),
      .has_good_default = true,
      .make_trials = [&] { return matvec_trials(*right, outputs, depth, weights, tilings, lowering); },
  })];
}

}  // namespace torchwick::kernels
