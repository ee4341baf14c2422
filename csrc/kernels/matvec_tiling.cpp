#include "kernels/matvec_tiling.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/expr_writer.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;
using Tiling = MatvecTiling;

constexpr int kLoadsInFlight = 10;
constexpr int kStrip = ir::BlockFormat::kStrip;
// Four teams take a row this long in one step, so they gain from sharing it.
constexpr int64_t kLongestStaged = 2048;
// Smaller products take about as long as an empty dispatch, however they are tiled.
constexpr int64_t kFewestTimedWeights = 256 * kKiB;
// A trial reads its way through this much memory, so that little of it comes from a cache.
constexpr int64_t kTimedBytes = 64 * kMiB;
constexpr int64_t kMostTimedDispatches = 32;

Tiling choose_tiling(int64_t rows, int64_t columns, int64_t packets, int weights, const Profile& profile) {
  if (!profile.threads_cooperate) {
    if (rows == 1) return {.threads = 64, .lanes = 1, .columns = 4 / weights};
    return {.threads = 16, .lanes = 1, .rows = 4, .columns = 8 / weights};
  }
  const auto lanes_up_to = [&](int most) {
    return static_cast<int>(std::clamp<int64_t>(next_power_of_two(packets), 8, most));
  };
  const int columns_of_rows = profile.matvec_sums >= 32 ? 4 : 2;
  if (rows > 1) {
    return {.threads = 128,
            .lanes = lanes_up_to(32),
            .rows = profile.matvec_sums / columns_of_rows,
            .columns = columns_of_rows / weights};
  }
  // A small matrix is bound by latency, so a team is wide enough to have all of a column in flight at once. Many short
  // columns fill the device anyway, and narrow teams spend less on adding up.
  const bool many_short = columns * weights >= 16384 && packets <= 256;
  const int lanes = lanes_up_to(many_short ? 32 : 256);
  const int columns_at_once = columns * weights >= 4096 ? 4 : 2;
  const auto unroll = static_cast<int>(std::min<int64_t>(ceil_div(packets, lanes), kLoadsInFlight / columns_at_once));
  return {.threads = std::max(lanes, 128), .lanes = lanes, .columns = columns_at_once / weights, .unroll = unroll};
}

// Decoding makes these bound by arithmetic as much as by memory, and by the time to fetch their own code. So a thread
// takes few columns unless there are very many.
Tiling choose_strip_tiling(int64_t outputs, int64_t packets, int strips, int weights, const Profile& profile) {
  auto lanes = static_cast<int>(std::clamp<int64_t>(next_power_of_two(packets), 8, 128));
  // Lanes past the end of a row work as hard as the others. Half as many pay where they save an eighth of the work.
  if (packets > lanes && 8 * round_up(packets, lanes / 2) <= 7 * round_up(packets, lanes)) lanes /= 2;
  const int64_t products = outputs * weights;
  if (strips == 2) {
    return {
        .threads = 256, .lanes = lanes, .columns = (products < 8192 ? 2 : 4) / weights, .fenced = true, .staged = true};
  }
  const int sums = products < 4096 ? 2 : products < 16384 ? 4 : profile.strip_sums;
  return {.threads = 128, .lanes = lanes, .columns = sums / weights, .fenced = true};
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

Tiling usual_tiling(const ir::Node& node, int64_t outputs, int weights, const Lowering& lowering) {
  const Profile& profile = lowering.target.profile;
  const int strips = strips_at_once(node, lowering);
  const int packet = strips > 0 ? strips * kStrip : choose_packet(node, lowering.graph);
  const int64_t packets = node.dims[kDepth] / packet;
  Tiling tiling = strips > 0 && node.dims[kRows] == 1 && profile.threads_cooperate
                      ? choose_strip_tiling(outputs, packets, strips, weights, profile)
                      : choose_tiling(node.dims[kRows], outputs, packets, weights, profile);
  tiling.packet = packet;
  tiling.strips = strips;
  return tiling;
}

// The lanes alone decide the order of a sum, so these all give the same bits.
std::vector<Tiling> rivals_of(const Tiling& usual, int weights, const Profile& profile) {
  std::vector<Tiling> tilings = {usual};
  if (usual.columns > 1) tilings.emplace_back(usual).columns /= 2;
  if (2 * usual.columns * weights <= profile.strip_sums) tilings.emplace_back(usual).columns *= 2;
  if (usual.unroll > 1) tilings.emplace_back(usual).unroll /= 2;
  return tilings;
}

// Bare products of one row with weights like those of `right`. The arguments are the row, the weights and the results.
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

MatvecTiling choose_matvec_tiling(const ir::Node& node, const Lowering& lowering) {
  const int64_t batch = node.dims[kBatch];
  const int64_t depth = node.dims[kDepth];
  const ir::Expr& right = node.inputs[kRight];
  const auto weights = static_cast<int>(weights_of(node.stores[0]).size());
  // The batch may vary without a new shader, except where it is one row's choice of experts.
  const bool one_row = is_indexed(right) && constant_along(node.inputs[kLeft], 1, batch, node.dims[kRows] * depth);
  const Tiling usual = usual_tiling(node, node.dims[kColumns] * (one_row ? batch : 1), weights, lowering);

  int64_t outputs = 0;
  for (const ir::Store& store : node.stores) outputs += store.place->count();
  const bool decodes = node.dims[kRows] == 1 && (batch == 1 || one_row) && right->is_load() && usual.packet > 1;
  const Target& target = lowering.target;
  if (!decodes || outputs * depth < kFewestTimedWeights || target.profile.timed_outputs == 0) return usual;

  const ir::BlockFormat* format = lowering.graph.buffers[right->buffer].format;
  const std::vector<Tiling> tilings = rivals_of(usual, weights, target.profile);
  return tilings[target.winner_of({
      .name = fmt::format("matvec-{}x{}x{}-{}-from-{}x{}x{}", weights, outputs, depth,
                          format ? format->name : name_of(right->dtype), usual.lanes, usual.columns, usual.packet),
      .entries = tilings.size(),
      .is_close = true,
      .make_trials = [&] { return matvec_trials(*right, outputs, depth, weights, tilings, lowering); },
  })];
}

}  // namespace torchwick::kernels
