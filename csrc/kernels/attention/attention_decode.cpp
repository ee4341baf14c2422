#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/attention/attention_splits.h"
#include "kernels/matmul/rounded_rows.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;
using ir::DType;

// A thread keeps its share of a query and of an output in registers.
constexpr int64_t kLargestShare = 32;
constexpr int kStrip = ir::BlockFormat::kStrip;

int widest_packet(int64_t depth) { return depth % 8 == 0 ? 8 : 4; }

// A team is no wider than a subgroup, unless that would leave each thread too large a share. All its threads repeat
// the softmax's arithmetic, so it has more than 16 only for the longest heads.
int64_t lanes_for(int64_t depth, int packet, const Target& target) {
  const int64_t packets = depth / packet;
  const int64_t fewest = next_power_of_two(ceil_div(depth, target.profile.query_share));
  const int64_t widest = std::min(target.capabilities.min_subgroup_size, depth > 256 ? 32 : 16);
  return std::min<int64_t>({packets & -packets, std::max(widest, fewest), 32});
}

// The legend of attention_decode.wgsl explains these.
struct Tiling {
  int threads;
  int packet;
  int64_t lanes;
  int64_t rows;
  int64_t unroll;
  // The teams in a subgroup.
  int64_t joined_teams;
};

int64_t workgroup_bytes(const Tiling& tiling, const ir::Node& node) {
  const int64_t staged = (tiling.rows + 2 * node.dims[kQueries]) * node.dims[kDepth];
  const int64_t parts = tiling.rows * tiling.threads / tiling.lanes / tiling.joined_teams;
  return 4 * (staged + std::max(parts * node.dims[kDepth], staged) + 2 * parts);
}

Tiling choose_tiling(const ir::Node& node, const Lowering& lowering) {
  const Target& target = lowering.target;
  const int64_t depth = node.dims[kDepth];
  const bool in_strips = is_quantized_in_runs(node.inputs[kKey], kStrip, lowering.graph) &&
                         is_quantized_in_runs(node.inputs[kValue], kStrip, lowering.graph) && depth % kStrip == 0 &&
                         depth / lanes_for(depth, kStrip, target) <= kLargestShare;
  const int packet = in_strips ? kStrip
                               : std::min(packet_length(node.inputs[kKey], depth, lowering.graph),
                                          packet_length(node.inputs[kValue], depth, lowering.graph));
  const int64_t lanes = lanes_for(depth, packet, target);
  const int64_t shares = std::clamp<int64_t>(target.profile.query_share * lanes / depth, 1, 4);
  const int64_t unroll = std::min(shares, ceil_div(target.profile.attention_unroll, 2));

  // With few keys, a workgroup for each query is soonest done, until a batch has more than the GPU runs at once.
  // With many, queries should share the reading of them.
  const bool many_keys = has_many_keys(node, target);
  const int64_t head_rows = node.dims[kGroup] * node.dims[kQueries];
  const int64_t all_rows =
      target.options.exact_shapes && !many_keys ? node.dims[kBatch] * node.dims[kHeads] * head_rows : 1;
  const int64_t most_rows = many_keys ? shares : std::min<int64_t>(shares, all_rows > 256 ? 2 : 1);
  Tiling tiling{.threads = all_rows > 1024  ? 64
                           : all_rows > 512 ? 128
                                            : 256,
                .packet = packet,
                .lanes = lanes,
                .rows = ceil_div(head_rows, ceil_div(head_rows, most_rows)),
                .unroll = many_keys && !in_strips ? 1 : unroll,
                .joined_teams = std::max<int64_t>(std::min(target.capabilities.min_subgroup_size, 32) / lanes, 1)};
  if (!target.profile.threads_cooperate) tiling.threads = 32;
  while (workgroup_bytes(tiling, node) > target.capabilities.max_workgroup_bytes) tiling.threads /= 2;
  return tiling;
}

// Rows that go together have their shuffles under way at once. With long shares, that takes too many registers.
void add_turns(Hooks& hooks, int64_t rows, bool together) {
  const int64_t turns = together ? 1 : rows;
  hooks.define("TURNS", turns);
  for (int64_t turn = 0; turn < turns; ++turn) {
    for (int64_t row = 0; row < rows; ++row)
      hooks.define(fmt::format("TAKES_{}_{}", turn, row), together || row == turn);
  }
}

void add_appends(Hooks& hooks, const ir::Node& node) {
  const ir::Term& key = *node.stores[kKeyAppend].place;
  const ir::Term& value = *node.stores[kValueAppend].place;
  hooks.add_value("new_key", node.inputs[kNewKey], {ir::result(0, DType::F32)});
  hooks.add_value("new_value", node.inputs[kNewValue]);
  hooks.add_value("appended_key_offset", key.args[0]);
  hooks.add_value("appended_value_offset", value.args[0]);
  hooks.add_parameter("key_step", key.step);
  hooks.add_parameter("value_step", value.step);
}

void add_head_sums(Hooks& hooks, const ir::Node& node) {
  hooks.define("QUERY_SUM", static_cast<bool>(node.inputs[kQuerySum]));
  hooks.define("KEY_SUM", static_cast<bool>(node.inputs[kNewKeySum]));
  hooks.define("HEAD_SUMS", node.inputs[kQuerySum] || node.inputs[kNewKeySum]);
  if (node.inputs[kQuerySum]) hooks.add_value("query_sum_term", node.inputs[kQuerySum]);
  if (node.inputs[kNewKeySum]) hooks.add_value("key_sum_term", node.inputs[kNewKeySum]);
}

}  // namespace

bool runs_as_decode(const ir::Node& attention, const Target& target) {
  const int64_t depth = attention.dims[kDepth];
  const int64_t queries = attention.dims[kQueries];
  // Their new keys and values lie in workgroup memory, twice, beside up to four queries.
  const bool few = target.options.has_one_size && queries <= kFewTokens &&
                   8 * (2 * queries + 4) * depth + kKiB <= target.capabilities.max_workgroup_bytes;
  return (queries == 1 || few) && attention.dims[kValueDepth] == depth &&
         depth / lanes_for(depth, widest_packet(depth), target) <= kLargestShare;
}

bool can_append(const ir::Node& attention, const Target& target) {
  const auto packed = [&](Output output) {
    const ir::Term& place = *attention.stores[output].place;
    return is_packed(place, size_of(place.dtype) == 2 ? widest_packet(attention.dims[kDepth]) : 4);
  };
  return runs_as_decode(attention, target) && packed(kKeyAppend) && packed(kValueAppend);
}

void lower_attention_decode(const ir::Node& node, Lowering& lowering) {
  const auto [threads, packet, lanes, rows, unroll, joined_teams] = choose_tiling(node, lowering);
  const int64_t shuffled = std::min<int64_t>(lanes, lowering.target.capabilities.min_subgroup_size);
  const int64_t blocks = ceil_div(node.dims[kGroup] * node.dims[kQueries], rows);
  const bool append = static_cast<bool>(node.inputs[kNewKey]);

  const AttentionSplits splits(node, node.dims[kBatch] * node.dims[kHeads] * blocks, AttentionSplits::kShortestSpan,
                               lowering);
  Hooks hooks(lowering.graph, lowering.target,
              {"attention_decode", "attention_packets", "attention_keys", "attention_store"}, threads);
  hooks.define("ROWS", rows);
  hooks.define("QUERIES", node.dims[kQueries]);
  hooks.define("LANES", lanes);
  hooks.define("SHUFFLES", std::countr_zero(static_cast<uint64_t>(shuffled)));
  hooks.define("SPANS_SUBGROUPS", lanes > shuffled);
  hooks.define("TEAM_SHUFFLES", std::countr_zero(static_cast<uint64_t>(joined_teams)));
  hooks.define("PACKET", packet);
  hooks.define("QUADS", packet / 4);
  hooks.define("PIECES", node.dims[kDepth] / lanes / packet);
  hooks.define("UNROLL", unroll);
  hooks.define("APPEND", append);
  const bool bytes = packet == kStrip && rounds_to_bytes(node.inputs[kKey], lowering.target);
  hooks.define("BYTES", bytes);
  add_turns(hooks, rows, node.dims[kDepth] / lanes <= 8 || bytes);
  // Only the keys and the batch vary, and the hooks up to the keys' own divide by neither.
  hooks.fix_divisors(true);
  splits.add_stores(hooks);
  if (append) {
    hooks.add_packet_store("append_key", node.stores[kKeyAppend], packet);
    hooks.add_packet_store("append_value", node.stores[kValueAppend], packet);
  }
  hooks.write_stores();
  hooks.add_value("query", node.inputs[kQuery], {ir::result(0, DType::F32)});
  add_head_sums(hooks, node);
  if (append) add_appends(hooks, node);
  hooks.fix_divisors(false);
  splits.add_keys(hooks, packet, packet, bytes);
  splits.add_dispatch(hooks, fmt::format("attention_decode_rows{}{}", rows, append ? "_append" : ""));
  splits.add_merge();
}

}  // namespace torchwick::kernels
