#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;
using ir::DType;

// Up to here, one pass over all the keys is quicker than a second dispatch.
constexpr int64_t kFewKeys = 256;
constexpr int64_t kShortestSpan = 64;
// Keeps a thread under lavapipe's limit on loop iterations.
constexpr int64_t kLongestSpan = 16384;
constexpr int64_t kEnoughWorkgroups = 256;

struct Tiling {
  int threads;
  int64_t rows;
  int64_t slices;
  int64_t folded;
  int64_t shared_values;
};

int64_t width_of(const ir::Node& node) { return std::max(node.dims[kDepth], node.dims[kValueDepth]); }

Tiling choose_tiling(const ir::Node& node, const Capabilities& capabilities) {
  const bool decoding = node.dims[kQueries] == 1;
  const int64_t width = width_of(node);
  const int64_t value_depth = node.dims[kValueDepth];
  const int64_t budget = std::min(capabilities.max_workgroup_bytes, decoding ? 48 * kKiB : 16 * kKiB) / 4;

  Tiling tiling{};
  tiling.threads = decoding && budget >= 8 * kKiB ? 256 : 128;
  if (capabilities.software) tiling.threads = static_cast<int>(std::max<int64_t>(next_power_of_two(width / 4), 64));
  tiling.slices = std::min<int64_t>(std::bit_floor(static_cast<uint64_t>(tiling.threads / (value_depth / 4))), 32);
  for (tiling.rows = decoding ? std::min<int64_t>(node.dims[kGroup], 8) : 8;; tiling.rows = ceil_div(tiling.rows, 2)) {
    const int64_t room = budget - (tiling.rows + 2) * width - tiling.rows * (tiling.slices + 12);
    tiling.folded = std::clamp<int64_t>(room / (tiling.slices * value_depth), 1, tiling.rows);
    tiling.shared_values = std::max(
        {tiling.rows * tiling.threads, (tiling.rows + 2) * width, tiling.folded * tiling.slices * value_depth});
    if (tiling.shared_values <= room || tiling.rows == 1) return tiling;
  }
}

int64_t choose_splits(int64_t workgroups, int64_t keys, const Target& target) {
  const int64_t fewest = ceil_div(keys, kLongestSpan);
  if (target.capabilities.software) return fewest;
  const int64_t wanted = std::min(kEnoughWorkgroups / workgroups, ceil_div(keys, kShortestSpan));
  if (!target.variants.split_keys.value_or(keys > kFewKeys && wanted > 1)) return fewest;
  return std::max({fewest, wanted, int64_t{2}});
}

int64_t largest_divisor(int64_t value, int64_t limit) {
  while (value % limit != 0) --limit;
  return limit;
}

void add_final_stores(Hooks& hooks, const ir::Node& node) {
  const auto add = [&](const char* define, std::string_view name, const ir::Store& store) {
    hooks.define(define, static_cast<bool>(store.place));
    if (store.place) hooks.add_store(name, store, {ir::result(0, DType::F32)});
  };
  add("OUTPUT", "store_output", node.stores[kOutput]);
  add("LOG_SUM_EXP", "store_log_sum_exp", node.stores[kLogSumExp]);
}

ir::Expr appended_row(const ir::Store& store) {
  return ir::apply(ir::Op::TruncDiv, {store.place->args[0], ir::int32(store.place->step)});
}

void add_inputs(Hooks& hooks, const ir::Node& node, int key_packet) {
  const auto input_or = [&](Input input, const ir::Expr& absent) {
    return node.inputs[input] ? node.inputs[input] : absent;
  };
  const Results head_sum = {ir::result(0, DType::F32)};
  hooks.add_value("query", node.inputs[kQuery], head_sum);
  hooks.add_packet("key", node.inputs[kKey], key_packet);
  hooks.add_packet("value", node.inputs[kValue], 4);
  hooks.add_value("mask", input_or(kMask, ir::constant(0.0F)));
  hooks.add_value("first_key", input_or(kFirstKey, ir::int32(0)));
  hooks.add_value("end_key", input_or(kEndKey, ir::int32(node.dims[kKeys])));

  hooks.define("QUERY_SUM", static_cast<bool>(node.inputs[kQuerySum]));
  hooks.define("KEY_SUM", static_cast<bool>(node.inputs[kNewKeySum]));
  hooks.define("HEAD_SUMS", node.inputs[kQuerySum] || node.inputs[kNewKeySum]);
  if (node.inputs[kQuerySum]) hooks.add_value("query_sum_term", node.inputs[kQuerySum]);
  if (node.inputs[kNewKeySum]) hooks.add_value("key_sum_term", node.inputs[kNewKeySum]);
  if (!node.inputs[kNewKey]) return;
  hooks.add_value("new_key", node.inputs[kNewKey], head_sum);
  hooks.add_value("new_value", node.inputs[kNewValue]);
  hooks.add_value("appended_key_row", appended_row(node.stores[kKeyAppend]));
  hooks.add_value("appended_value_row", appended_row(node.stores[kValueAppend]));
}

void lower_attention_merge(const ir::Node& node, const ir::Expr& partial, int64_t rows, int64_t splits,
                           Lowering& lowering) {
  constexpr int64_t kColumns = 16;
  Hooks hooks(lowering.graph, lowering.target, {"attention_merge", "attention_store"}, 256);
  hooks.define("COLUMNS", kColumns);
  hooks.define("VALUE_DEPTH", node.dims[kValueDepth]);
  add_final_stores(hooks, node);
  hooks.write_stores();
  hooks.add_value("partial", partial);
  hooks.add_parameter("splits", splits);
  lowering.dispatches.push_back(hooks.finish("attention_merge", rows * ceil_div(node.dims[kValueDepth], kColumns)));
}

}  // namespace

bool benefits_from_key_bounds(const ir::Node& attention, const Target& target) {
  return target.variants.scan_mask.value_or(attention.dims[kKeys] > kFewKeys);
}

bool can_append(const ir::Node& attention, const ir::Store& key, const ir::Store& value, const Target& target) {
  const int64_t depth = attention.dims[kDepth];
  const int key_packet = size_of(key.place->dtype) == 2 && depth % 8 == 0 ? 8 : 4;
  // With a second block of rows, another workgroup would read the new key.
  return attention.dims[kQueries] == 1 &&
         attention.dims[kGroup] <= choose_tiling(attention, target.capabilities).rows &&
         is_packed(*key.place, key_packet) && is_packed(*value.place, 4);
}

void lower_attention(const ir::Node& node, Lowering& lowering) {
  const Capabilities& capabilities = lowering.target.capabilities;
  const Tiling tiling = choose_tiling(node, capabilities);
  const int64_t heads = node.dims[kBatch] * node.dims[kHeads];
  const int64_t rows = heads * node.dims[kGroup] * node.dims[kQueries];
  const int64_t blocks = ceil_div(rows / heads, tiling.rows);
  const int64_t splits = choose_splits(heads * blocks, node.dims[kKeys], lowering.target);
  const bool append = static_cast<bool>(node.inputs[kNewKey]);
  const int key_packet = packet_length(node.inputs[kKey], node.dims[kDepth], lowering.graph);

  ir::Expr partial;
  std::vector<std::string_view> skeletons = {"attention"};
  if (splits > 1) {
    partial = lowering.graph.add_temporary(DType::F32, rows * splits * (node.dims[kValueDepth] + 2));
  } else {
    skeletons.emplace_back("attention_store");
  }

  Hooks hooks(lowering.graph, lowering.target, skeletons, tiling.threads);
  hooks.define("ROWS", tiling.rows);
  hooks.define("SLICES", tiling.slices);
  hooks.define("FOLDED", tiling.folded);
  hooks.define("SHARED_VALUES", tiling.shared_values);
  hooks.define("GROUP", node.dims[kGroup]);
  hooks.define("DEPTH", node.dims[kDepth]);
  hooks.define("VALUE_DEPTH", node.dims[kValueDepth]);
  hooks.define("KEY_PACKET", key_packet);
  hooks.define("KEY_QUADS", key_packet / 4);
  hooks.define("KEY_UNROLL", capabilities.software ? 1 : largest_divisor(node.dims[kDepth] / key_packet, 16));
  hooks.define("VALUE_UNROLL", capabilities.software ? 1 : std::min<int64_t>(tiling.threads / tiling.slices, 8));
  hooks.define("STAGING_ROUNDS", ceil_div((tiling.rows + (append ? 2 : 0)) * width_of(node), tiling.threads));
  hooks.define("SHORTEST_SPAN", kShortestSpan);
  hooks.define("SPLIT", splits > 1);
  hooks.define("APPEND", append);

  if (partial) {
    hooks.add_store("store_partial", {partial, ir::result(0, DType::F32)}, {ir::result(0, DType::F32)});
  } else {
    add_final_stores(hooks, node);
  }
  if (append) {
    hooks.add_packet_store("append_key", node.stores[kKeyAppend], key_packet);
    hooks.add_packet_store("append_value", node.stores[kValueAppend], 4);
  }
  hooks.write_stores();
  add_inputs(hooks, node, key_packet);

  hooks.add_parameter("queries", node.dims[kQueries]);
  hooks.add_parameter("keys", node.dims[kKeys]);
  hooks.add_parameter("blocks", blocks);
  hooks.add_parameter("splits", splits);
  hooks.add_parameter("scale", std::bit_cast<uint32_t>(node.scale));
  lowering.dispatches.push_back(
      hooks.finish(fmt::format("attention_rows{}{}", tiling.rows, append ? "_append" : ""), heads * blocks * splits));
  if (partial) lower_attention_merge(node, partial, rows, splits, lowering);
}

}  // namespace torchwick::kernels
