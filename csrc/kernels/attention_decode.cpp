#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/attention_splits.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;
using ir::DType;

// A thread keeps its share of a query and of an output in registers.
constexpr int64_t kLargestShare = 32;

int widest_packet(int64_t depth) { return depth % 8 == 0 ? 8 : 4; }

// A team is no wider than a subgroup, unless that would leave each thread too large a share.
int64_t lanes_for(int64_t depth, int packet, const Target& target) {
  const int64_t packets = depth / packet;
  const int64_t fewest = next_power_of_two(ceil_div(depth, target.profile.query_share));
  return std::min<int64_t>({packets & -packets, std::max<int64_t>(target.capabilities.min_subgroup_size, fewest), 32});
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
  return attention.dims[kQueries] == 1 && attention.dims[kValueDepth] == depth &&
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
  const Capabilities& capabilities = lowering.target.capabilities;
  const Profile& profile = lowering.target.profile;
  const int64_t depth = node.dims[kDepth];
  const int packet = std::min(packet_length(node.inputs[kKey], depth, lowering.graph),
                              packet_length(node.inputs[kValue], depth, lowering.graph));
  const int64_t lanes = lanes_for(depth, packet, lowering.target);
  const int64_t shuffled = std::min<int64_t>(lanes, capabilities.min_subgroup_size);
  const int64_t share = depth / lanes;
  const int64_t shares = std::max<int64_t>(profile.query_share / share, 1);
  // With few keys, a workgroup for each query is soonest done. With many, queries should share the reading of them.
  const int64_t most_rows = has_many_keys(node, lowering.target) ? std::min<int64_t>(shares, 4) : 1;
  const int64_t blocks = ceil_div(node.dims[kGroup], most_rows);
  const int64_t rows = ceil_div(node.dims[kGroup], blocks);
  int threads = profile.threads_cooperate ? 256 : 32;
  while (4 * (threads * (share + 2) + (rows + 2) * depth) > capabilities.max_workgroup_bytes) threads /= 2;
  const bool append = static_cast<bool>(node.inputs[kNewKey]);

  const AttentionSplits splits(node, node.dims[kBatch] * node.dims[kHeads] * blocks, AttentionSplits::kShortestSpan,
                               lowering);
  Hooks hooks(lowering.graph, lowering.target, {"attention_decode", "attention_keys", "attention_store"}, threads);
  hooks.define("ROWS", rows);
  hooks.define("LANES", lanes);
  hooks.define("SHUFFLES", std::countr_zero(static_cast<uint64_t>(shuffled)));
  hooks.define("SPANS_SUBGROUPS", lanes > shuffled);
  hooks.define("PACKET", packet);
  hooks.define("QUADS", packet / 4);
  hooks.define("PIECES", share / packet);
  hooks.define("UNROLL", std::min(shares, ceil_div(profile.attention_unroll, 2)));
  hooks.define("FENCE", profile.threads_cooperate);
  hooks.define("APPEND", append);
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
  splits.add_keys(hooks, packet, packet);
  // As constants, these would let the driver unroll the loops into code that takes longer to fetch than to run.
  hooks.add_parameter("depth", depth);
  hooks.add_parameter("teams", threads / lanes);
  splits.add_dispatch(hooks, fmt::format("attention_decode_rows{}{}", rows, append ? "_append" : ""));
  splits.add_merge();
}

}  // namespace torchwick::kernels
