#include "kernels/attention/attention_splits.h"

#include <algorithm>
#include <bit>

#include "kernels/attention/strided.h"

namespace torchwick::kernels {
namespace {

using namespace ir::attention;
using ir::DType;

// Up to here, one pass over all the keys is quicker than a second dispatch.
constexpr int64_t kFewKeys = 512;
// Keeps a thread under lavapipe's limit on loop iterations.
constexpr int64_t kLongestSpan = 16384;
constexpr int64_t kThreadsAWorkgroup = 256;

int64_t choose_splits(const ir::Node& node, int64_t workgroups, int64_t shortest_span, const Target& target) {
  const int64_t keys = node.dims[kKeys];
  // On a GPU, a plan for a growing cache should cost no more for the keys that are not there yet.
  const bool has_no_limit = has_one_page(node) && target.capabilities.kind != AdapterKind::Software;
  const int64_t fewest = has_no_limit ? 1 : ceil_div(keys, kLongestSpan);
  if (!target.profile.threads_cooperate) return fewest;
  const int64_t enough = target.profile.busy_threads / kThreadsAWorkgroup;
  const int64_t wanted = std::min(enough / workgroups, ceil_div(keys, shortest_span));
  if (!target.variants.split_keys.value_or(keys > kFewKeys && wanted > 1)) return fewest;
  return std::max({fewest, wanted, int64_t{2}});
}

bool add_packets(Hooks& hooks, const ir::Expr& keys, int key_packet, const ir::Expr& values, int value_packet) {
  const DType of_keys = hooks.add_raw_packet("_key", keys, key_packet);
  return hooks.add_raw_packet("_value", values, value_packet) == DType::F16 && of_keys == DType::F16;
}

}  // namespace

bool has_one_page(const ir::Node& attention) {
  const ir::Expr& keys = attention.inputs[kKey];
  return is_paged(keys) && keys->step == attention.dims[kKeys] * attention.dims[kDepth];
}

bool has_many_keys(const ir::Node& attention, const Target& target) {
  return target.variants.many_keys.value_or(attention.dims[kKeys] > kFewKeys);
}

int64_t row_block_count(const ir::Node& attention, int64_t rows) {
  const auto& dims = attention.dims;
  return dims[kBatch] * dims[kHeads] * ceil_div(dims[kGroup] * dims[kQueries], rows);
}

AttentionSplits::AttentionSplits(const ir::Node& node, int64_t workgroups, int64_t shortest_span, Lowering& lowering)
    : node_(node),
      lowering_(lowering),
      workgroups_(workgroups),
      splits_(choose_splits(node, workgroups, shortest_span, lowering.target)) {
  if (splits_ > 1) partial_ = lowering.graph.add_temporary(DType::F32, rows() * splits_ * (node.dims[kValueDepth] + 2));
}

int64_t AttentionSplits::rows() const {
  return node_.dims[kBatch] * node_.dims[kHeads] * node_.dims[kGroup] * node_.dims[kQueries];
}

void AttentionSplits::add_final_stores(Hooks& hooks, bool has_quads) const {
  const ir::Store& output = node_.stores[kOutput];
  const ir::Store& log_sum_exp = node_.stores[kLogSumExp];
  const Results results = {ir::result(0, DType::F32)};
  const bool in_quads = has_quads && output.place && holds_quads(output);
  hooks.define("SPLIT", false);
  hooks.define("IN_QUADS", in_quads);
  hooks.define("OUTPUT", static_cast<bool>(output.place));
  hooks.define("LOG_SUM_EXP", static_cast<bool>(log_sum_exp.place));
  if (in_quads) {
    hooks.add_quad_store("store_output", output, results);
  } else if (output.place) {
    hooks.add_store("store_output", output, results);
  }
  if (log_sum_exp.place) hooks.add_store("store_log_sum_exp", log_sum_exp, results);
  hooks.define("SINK", static_cast<bool>(node_.inputs[kSink]));
  if (node_.inputs[kSink]) hooks.add_value("sink", node_.inputs[kSink]);
}

void AttentionSplits::add_stores(Hooks& hooks, bool has_quads) const {
  if (!partial_) return add_final_stores(hooks, has_quads);
  hooks.define("SPLIT", true);
  hooks.define("IN_QUADS", false);
  hooks.add_store("store_partial", {partial_, ir::result(0, DType::F32)}, {ir::result(0, DType::F32)});
}

bool AttentionSplits::add_keys(Hooks& hooks, int key_packet, int value_packet, bool as_strips) const {
  const ir::Expr& keys = node_.inputs[kKey];
  const int64_t page = is_paged(keys) ? keys->step / node_.dims[kDepth] : 0;
  hooks.define("PAGE", has_one_page(node_) ? 1 : page);
  hooks.define("ONE_PAGE", has_one_page(node_));
  if (page > 0) {
    hooks.add_value("page_start", reindex(keys->args[0], {ir::Layout({{keys->count() / keys->step, keys->step}})}));
    hooks.add_parameter("pages", node_.dims[kKeys] / page);
  }
  const auto table = [](const ir::Expr& cache) {
    if (!is_paged(cache)) return cache;
    return ir::load(cache->buffer, cache->dtype,
                    ir::Layout::contiguous(cache->reach + cache->step, cache->first_element()));
  };
  if (!as_strips) return add_packets(hooks, table(keys), key_packet, table(node_.inputs[kValue]), value_packet);
  hooks.add_raw_strips("_key", table(keys), 1);
  hooks.add_raw_strips("_value", table(node_.inputs[kValue]), 1);
  return false;
}

bool AttentionSplits::add_row_keys(Hooks& hooks, int key_packet, int value_packet) const {
  if (is_paged(node_.inputs[kKey])) return add_keys(hooks, key_packet, value_packet);
  const auto& dims = node_.dims;
  const int64_t heads = dims[kBatch] * dims[kHeads];
  const Strided keys = as_strided(node_.inputs[kKey], heads, dims[kKeys], dims[kDepth], key_packet);
  const Strided values = as_strided(node_.inputs[kValue], heads, dims[kKeys], dims[kValueDepth], value_packet);
  hooks.define("PAGE", 0);
  hooks.define("ONE_PAGE", false);
  hooks.add_value("key_start", keys.starts);
  hooks.add_value("value_start", values.starts);
  hooks.add_parameter("key_stride", keys.stride);
  hooks.add_parameter("value_stride", values.stride);
  return add_packets(hooks, keys.flat, key_packet, values.flat, value_packet);
}

void AttentionSplits::add_scoring(Hooks& hooks) const {
  const auto input_or = [&](Input input, const ir::Expr& absent) {
    return node_.inputs[input] ? node_.inputs[input] : absent;
  };
  const ir::Expr scaled_product = ir::result(0, DType::F32);
  hooks.add_value("score", input_or(kScore, scaled_product), {scaled_product});
  hooks.add_value("first_key", input_or(kFirstKey, ir::int32(0)));
  hooks.add_value("end_key", input_or(kEndKey, ir::int32(node_.dims[kKeys])));
  hooks.define("GROUP", node_.dims[kGroup]);
  hooks.define("DEPTH", node_.dims[kDepth]);
  hooks.define("VALUE_DEPTH", node_.dims[kValueDepth]);
  hooks.add_parameter("keys", node_.dims[kKeys]);
  hooks.add_parameter("splits", splits_);
  hooks.add_parameter("scale", std::bit_cast<uint32_t>(node_.scale));
}

void AttentionSplits::add_dispatch(Hooks& hooks, std::string name) const {
  hooks.add_value("mask", node_.inputs[kMask] ? node_.inputs[kMask] : ir::constant(0.0F));
  add_scoring(hooks);
  lowering_.dispatches.push_back(hooks.finish(std::move(name), workgroups()));
}

void AttentionSplits::add_row_dispatch(Hooks& hooks, std::string name, int64_t block_rows,
                                       std::optional<int64_t> workgroups) const {
  const int64_t heads = node_.dims[kBatch] * node_.dims[kHeads];
  const int64_t blocks = row_block_count(node_, block_rows);
  add_strided_mask(hooks, node_);
  add_scoring(hooks);
  hooks.define("ROWS", block_rows);
  hooks.define("BOUNDED", node_.inputs[kFirstKey] || node_.inputs[kEndKey]);
  hooks.add_parameter("heads", heads);
  hooks.add_parameter("queries", node_.dims[kQueries]);
  hooks.add_parameter("blocks", blocks / heads);
  lowering_.dispatches.push_back(hooks.finish(std::move(name), workgroups.value_or(blocks * splits_)));
}

void AttentionSplits::add_merge() const {
  if (!partial_) return;
  const bool few = runs_as_decode(node_, lowering_.target) || node_.dims[kQueries] == 1;
  // Many queries fill the device by themselves, and have few splits to share.
  const int64_t columns = few ? 16 : 32;
  Hooks merge(lowering_.graph, lowering_.target, {"attention_merge", "attention_store"}, few ? 256 : 32);
  merge.define("COLUMNS", columns);
  merge.define("VALUE_DEPTH", node_.dims[kValueDepth]);
  add_final_stores(merge, !few);
  merge.write_stores();
  merge.add_value("partial", partial_);
  merge.add_parameter("splits", splits_);
  const int64_t pieces = ceil_div(node_.dims[kValueDepth], columns * (merge.defined("IN_QUADS") != 0 ? 4 : 1));
  lowering_.dispatches.push_back(merge.finish("attention_merge", rows() * pieces));
}

}  // namespace torchwick::kernels
