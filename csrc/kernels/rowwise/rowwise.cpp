#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::rowwise;

constexpr int kThreads = 256;
// Keeps sums accurate, and loops far from lavapipe's limit.
constexpr int64_t kLongestWalk = 4096;

void add_fold(Hooks& hooks, const ir::Node& node, int packet = 1) {
  hooks.add_store("store", node.stores[0], {ir::result(0, compute_type(node.inputs[0]->dtype))});
  hooks.write_stores();
  hooks.add_fold("", node, packet);
  hooks.add_parameter("rows", node.dims[kRows]);
  hooks.add_parameter("length", node.dims[kLength] / packet);
}

int64_t lanes_for(int64_t length) { return std::min<int64_t>(next_power_of_two(ceil_div(length, 4)), kThreads); }

// The elements that a thread loads at once. Integers, such as the bounds of a mask, keep one shader for all lengths.
int packet_to_fold(const ir::Node& node, const Target& target) {
  if (!is_float(node.inputs[0]->dtype) || !fills_gpu(node.dims[kRows] * node.dims[kLength], target)) return 1;
  for (const int length : {8, 4}) {
    const auto is_whole = [&](const ir::Term& term) {
      return term.is_load() && is_float(term.dtype) && is_packed(term, length);
    };
    if (node.dims[kLength] % length == 0 && contains(node.inputs[0], is_whole)) return length;
  }
  return 1;
}

}  // namespace

void lower_reduce(const ir::Node& node, Lowering& lowering) {
  const int64_t rows = node.dims[kRows];
  const int packet = packet_to_fold(node, lowering.target);
  const int64_t length = node.dims[kLength] / packet;
  const Profile& profile = lowering.target.profile;
  const bool teams = profile.threads_cooperate && runs_along_inner(node.inputs[0], node.dims[kLength]);
  const int64_t lanes = teams ? lanes_for(length) : 1;

  const int64_t walk = ceil_div(length, lanes);
  int64_t chunks = ceil_div(walk, kLongestWalk);
  // Each thread has one load on its way, and it takes many more of those to keep the memory busy than the cores.
  const int64_t threads = (packet > 1 ? 8 : 1) * profile.busy_threads;
  if (walk * packet > 128 || walk > 64) chunks = std::max(chunks, std::min(walk / 8, threads / (rows * lanes)));

  ir::Node first = node;
  ir::Node second = node;
  if (chunks > 1) {
    const ir::DType dtype = compute_type(node.inputs[0]->dtype);
    second.inputs[0] = lowering.graph.add_temporary(dtype, rows * chunks);
    second.dims[kLength] = chunks;
    first.stores[0] = {second.inputs[0], ir::result(0, dtype)};
  }

  Hooks hooks(lowering.graph, lowering.target, {"reduce"}, kThreads);
  add_fold(hooks, first, packet);
  hooks.define("TEAMS", teams);
  hooks.add_parameter("lanes", lanes);
  hooks.add_parameter("chunks", chunks);
  hooks.add_parameter("chunk_length", ceil_div(length, chunks));
  lowering.dispatches.push_back(
      hooks.finish(fmt::format("reduce_{}", info(node.combine).name), ceil_div(rows * chunks * lanes, kThreads)));
  if (chunks > 1) lower_reduce(second, lowering);
}

void lower_scan(const ir::Node& node, Lowering& lowering) {
  const int64_t length = node.dims[kLength];
  const int64_t lanes = lanes_for(length);
  Hooks hooks(lowering.graph, lowering.target, {"scan"}, kThreads);
  add_fold(hooks, node);
  hooks.add_parameter("lanes", lanes);
  hooks.add_parameter("range", ceil_div(length, lanes));
  lowering.dispatches.push_back(
      hooks.finish(fmt::format("scan_{}", info(node.combine).name), ceil_div(node.dims[kRows] * lanes, kThreads)));
}

void lower_select(const ir::Node& node, Lowering& lowering) {
  constexpr uint32_t kMostThreads = 1024;
  // A few rows wait for their loads, so each wants as many threads as there may be.
  const bool is_crowded = node.dims[kRows] * kThreads >= lowering.target.profile.busy_threads;
  const auto most = std::min<uint32_t>(lowering.target.capabilities.max_workgroup_threads, kMostThreads);
  const int threads = is_crowded ? kThreads : static_cast<int>(std::bit_floor(most));
  Hooks hooks(lowering.graph, lowering.target, {"select"}, threads);
  hooks.add_store("store", node.stores[0], {ir::result(0, ir::DType::I32)});
  hooks.write_stores();
  hooks.add_value("element", node.inputs[0]);
  hooks.add_parameter("length", node.dims[kLength]);
  hooks.add_parameter("range", ceil_div(node.dims[kLength], threads));
  hooks.add_parameter("kept", node.kept);
  lowering.dispatches.push_back(hooks.finish("select", node.dims[kRows]));
}

void lower_merge(const ir::Node& node, Lowering& lowering) {
  const int64_t count = node.dims[kRows] * node.dims[kLength];
  const Results keys = {ir::result(0, node.inputs[0]->dtype), ir::result(1, node.inputs[0]->dtype)};
  Hooks hooks(lowering.graph, lowering.target, {"merge"}, kThreads);
  hooks.define("STORES", std::ssize(node.stores));
  for (size_t s = 0; s < node.stores.size(); ++s) {
    hooks.add_store(fmt::format("store_{}", s), node.stores[s], {ir::result(0, ir::DType::I32)});
  }
  hooks.write_stores();
  hooks.add_value("element", node.inputs[0]);
  hooks.add_value("precedes", less(keys[0], keys[1]), keys);
  hooks.add_parameter("count", count);
  hooks.add_parameter("length", node.dims[kLength]);
  hooks.add_parameter("run_length", node.run_length);
  lowering.dispatches.push_back(hooks.finish("merge", ceil_div(count, kThreads)));
}

}  // namespace torchwick::kernels
