#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/attention/attention_splits.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;

struct RowTiling {
  int threads;
  int64_t rows;
  int64_t slices;
  int64_t folded;
  int64_t shared_values;
};

RowTiling choose_row_tiling(const ir::Node& node, const Profile& profile) {
  constexpr int64_t kBudget = 16 * kKiB / 4;
  const int64_t value_depth = node.dims[kValueDepth];
  RowTiling tiling{};
  tiling.threads =
      profile.threads_cooperate ? 128 : static_cast<int>(std::max<int64_t>(next_power_of_two(value_depth / 4), 64));
  tiling.slices = std::min<int64_t>(std::bit_floor(static_cast<uint64_t>(tiling.threads / (value_depth / 4))), 32);
  tiling.rows = node.dims[kQueries] == 1 ? std::min(node.dims[kGroup], profile.attention_rows) : profile.attention_rows;
  for (;; tiling.rows = ceil_div(tiling.rows, 2)) {
    const int64_t room = kBudget - tiling.rows * (node.dims[kDepth] + tiling.slices + 12);
    tiling.folded = std::clamp<int64_t>(room / (tiling.slices * value_depth), 1, tiling.rows);
    tiling.shared_values = std::max(tiling.rows * tiling.threads, tiling.folded * tiling.slices * value_depth);
    if (tiling.shared_values <= room || tiling.rows == 1) return tiling;
  }
}

int64_t largest_divisor(int64_t value, int64_t limit) {
  while (value % limit != 0) --limit;
  return limit;
}

}  // namespace

bool benefits_from_key_bounds(const ir::Node& attention, const Target& target) {
  return has_many_keys(attention, target);
}

void lower_attention(const ir::Node& node, Lowering& lowering) {
  const RowTiling tiling = choose_row_tiling(node, lowering.target.profile);
  const int key_packet = packet_length(node.inputs[kKey], node.dims[kDepth], lowering.graph);
  const int64_t unroll = lowering.target.profile.attention_unroll;

  const AttentionSplits splits(node, row_block_count(node, tiling.rows), AttentionSplits::kShortestSpan, lowering);
  Hooks hooks(lowering.graph, lowering.target,
              {"attention", "attention_rows", "attention_masks", "attention_keys", "attention_store"}, tiling.threads);
  hooks.define("SLICES", tiling.slices);
  hooks.define("FOLDED", tiling.folded);
  hooks.define("SHARED_VALUES", tiling.shared_values);
  hooks.define("KEY_PACKET", key_packet);
  hooks.define("KEY_QUADS", key_packet / 4);
  hooks.define("KEY_UNROLL", largest_divisor(node.dims[kDepth] / key_packet, unroll));
  hooks.define("VALUE_UNROLL", std::min(tiling.threads / tiling.slices, unroll));
  splits.add_stores(hooks);
  hooks.write_stores();
  hooks.add_value("query", node.inputs[kQuery]);
  splits.add_row_keys(hooks, key_packet, 4);
  splits.add_row_dispatch(hooks, fmt::format("attention_rows{}", tiling.rows), tiling.rows);
  splits.add_merge();
}

}  // namespace torchwick::kernels
