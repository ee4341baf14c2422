#include <algorithm>
#include <map>
#include <set>

#include "compiler/passes.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using namespace ir::matmul;

constexpr int64_t kLargestBuffer = 64 * kKiB;

bool runs_experts_on_one_token(const ir::Node& node) {
  return node.family == ir::Family::Matmul && is_indexed(node.inputs[kRight]) && node.dims[kRows] == 1 &&
         constant_along(node.inputs[kLeft], 1, node.dims[kBatch], node.dims[kDepth]);
}

// Nodes `first` to before `end` as a chain, if one workgroup can run them.
std::optional<kernels::Chain> as_chain(const Dataflow& flow, size_t first, size_t end, const Capabilities& limits) {
  const ir::Graph& graph = flow.graph();
  kernels::Chain chain{std::span(graph.nodes).subspan(first, end - first), {}};
  std::set<ir::BufferId> buffers;
  std::map<ir::BufferId, ir::DType> written;
  int64_t bytes = 0;
  for (const ir::Node& node : chain.nodes) {
    if (!kernels::fits_chain(node)) return std::nullopt;
    bytes += kernels::chain_workgroup_bytes(node);
    for (const ir::BufferId buffer : node.reads()) buffers.insert(buffer);
    for (const ir::Store& store : node.stores) {
      const ir::Term& place = *store.place;
      if (written.try_emplace(place.buffer, place.dtype).first->second != place.dtype) return std::nullopt;
      buffers.insert(place.buffer);
    }
  }

  const auto inside = [&](size_t number) { return first <= number && number < end; };
  for (const ir::BufferId id : buffers) {
    const ir::Buffer& buffer = graph.buffers[id];
    if (buffer.bytes > kLargestBuffer) return std::nullopt;
    const int64_t padded = round_up(buffer.bytes, 16);
    if (buffer.external || !written.contains(id) || bytes + padded > limits.max_workgroup_bytes) continue;
    if (!std::ranges::all_of(flow.readers(id), inside) || !std::ranges::all_of(flow.writers(id), inside)) continue;
    chain.locals.push_back(id);
    bytes += padded;
  }
  // One more binding is kept for faults.
  const bool binds = std::ssize(buffers) - std::ssize(chain.locals) < limits.max_storage_buffers;
  return binds && bytes <= limits.max_workgroup_bytes ? std::optional(chain) : std::nullopt;
}

}  // namespace

std::map<size_t, kernels::Chain> find_routing(const Dataflow& flow, const Target& target) {
  std::map<size_t, kernels::Chain> chains;
  for (size_t end = 0; end < flow.size(); ++end) {
    if (!runs_experts_on_one_token(flow.node(end))) continue;
    size_t first = end;
    while (first > 0 && kernels::fits_chain(flow.node(first - 1))) --first;
    for (; first + 1 < end; ++first) {
      if (std::optional<kernels::Chain> chain = as_chain(flow, first, end, target.capabilities)) {
        chains.emplace(first, std::move(*chain));
        break;
      }
    }
  }
  return chains;
}

}  // namespace torchwick::compiler
