#include <algorithm>
#include <map>
#include <set>

#include "compiler/passes.h"
#include "kernels/kernels.h"
#include "kernels/rowwise/quantize.h"

namespace torchwick::compiler {
namespace {

using namespace ir::matmul;

constexpr int64_t kLargestBuffer = 64 * kKiB;
constexpr int64_t kMostExperts = 1024;

// The tokens whose experts the node runs, a row at a time; or 0 if it does not. A token's experts share their row.
int64_t routed_tokens(const ir::Node& node) {
  if (node.family != ir::Family::Matmul || !is_indexed(node.inputs[kRight]) || node.dims[kRows] != 1) return 0;
  const int64_t pairs = node.dims[kBatch];
  int64_t tokens = 1;
  while (pairs % tokens != 0 || !constant_along(node.inputs[kLeft], tokens, pairs / tokens, node.dims[kDepth])) {
    if (++tokens >= pairs) return pairs;
  }
  return tokens;
}

// Whether each token's part of the domain touches only that token's part of the buffer.
bool keeps_tokens_apart(const ir::Term& access, const ir::Buffer& buffer, int64_t tokens) {
  const int64_t count = access.count() / tokens;
  const int64_t elements = buffer.bytes / (buffer.wide ? 4 : size_of(access.dtype));
  for (int64_t token = 0; token < tokens; ++token) {
    const ir::Layout own = ir::chain({ir::Layout::contiguous(count, token * count)}, access.index).back();
    if (own.offset() * tokens < token * elements) return false;
    if ((own.last_position() + access.reach + 1) * tokens > (token + 1) * elements) return false;
  }
  return elements % tokens == 0;
}

bool keeps_tokens_apart(const ir::Node& node, const std::map<ir::BufferId, ir::DType>& written, const ir::Graph& graph,
                        int64_t tokens) {
  const auto is_written = [&](const ir::Term& term) { return term.is_load() && written.contains(term.buffer); };
  bool apart = true;
  const auto check = [&](const ir::Term& term) {
    // The parts of a concatenation have domains of their own.
    if (term.kind == ir::Term::Kind::Concat) {
      apart =
          apart && std::ranges::none_of(term.args, [&](const ir::Expr& part) { return contains(part, is_written); });
    }
    if (is_written(term)) apart = apart && keeps_tokens_apart(term, graph.buffers[term.buffer], tokens);
  };
  node.for_each_term(check);
  for (const ir::Store& store : node.stores) check(*store.place);
  return apart;
}

// Nodes `first` to before `end` as a chain, if one workgroup can run them for each token.
std::optional<kernels::Chain> as_chain(const Dataflow& flow, size_t first, size_t end, int64_t tokens,
                                       const Capabilities& limits) {
  const ir::Graph& graph = flow.graph();
  kernels::Chain chain{std::span(graph.nodes).subspan(first, end - first), {}, tokens};
  std::set<ir::BufferId> buffers;
  std::map<ir::BufferId, ir::DType> written;
  int64_t bytes = 0;
  for (const ir::Node& node : chain.nodes) {
    if (kernels::writes_blocks(node, graph)) return std::nullopt;
    bytes += kernels::chain_workgroup_bytes(node, tokens, limits);
    for (const ir::BufferId buffer : node.reads()) buffers.insert(buffer);
    for (const ir::Store& store : node.stores) {
      const ir::Term& place = *store.place;
      if (written.try_emplace(place.buffer, place.dtype).first->second != place.dtype) return std::nullopt;
      buffers.insert(place.buffer);
    }
  }

  const auto is_apart = [&](const ir::Node& node) { return keeps_tokens_apart(node, written, graph, tokens); };
  if (tokens > 1 && !std::ranges::all_of(chain.nodes, is_apart)) return std::nullopt;

  const auto inside = [&](size_t number) { return first <= number && number < end; };
  for (const ir::BufferId id : buffers) {
    const ir::Buffer& buffer = graph.buffers[id];
    if (buffer.bytes / tokens > kLargestBuffer) return std::nullopt;
    const int64_t padded = round_up(buffer.bytes / tokens, 16);
    if (buffer.external || !written.contains(id) || bytes + padded > limits.max_workgroup_bytes) continue;
    if (!std::ranges::all_of(flow.readers(id), inside) || !std::ranges::all_of(flow.writers(id), inside)) continue;
    chain.locals.push_back(id);
    bytes += padded;
  }
  // One more binding is kept for faults.
  const bool binds = std::ssize(buffers) - std::ssize(chain.locals) < limits.max_storage_buffers;
  return binds && bytes <= limits.max_workgroup_bytes ? std::optional(chain) : std::nullopt;
}

using Chains = std::map<size_t, kernels::Chain>;

// Choosing a token's experts is many tiny steps, whichever way a model does it. They lead up to the first matmul.
Chains find_routing(const Dataflow& flow, const Target& target) {
  Chains chains;
  for (size_t end = 0; end < flow.size(); ++end) {
    const int64_t tokens = routed_tokens(flow.node(end));
    if (tokens == 0) continue;
    size_t first = end;
    while (first > 0 && kernels::fits_chain(flow.node(first - 1), tokens, kMostExperts)) --first;
    for (; first + 1 < end; ++first) {
      if (std::optional<kernels::Chain> chain = as_chain(flow, first, end, tokens, target.capabilities)) {
        chains.emplace(first, std::move(*chain));
        break;
      }
    }
  }
  return chains;
}

// The longest chain that has the norm's sum at `leader`, and lies from `begin` to before `limit`.
std::optional<kernels::Chain> chain_around(const Dataflow& flow, size_t leader, size_t begin, size_t limit,
                                           const Capabilities& limits) {
  const int64_t tokens = flow.node(leader).dims[ir::rowwise::kRows];
  const int64_t length = flow.node(leader).dims[ir::rowwise::kLength];
  std::optional<kernels::Chain> chain;
  const auto extends = [&](size_t added, size_t first, size_t end) {
    if (!kernels::fits_chain(flow.node(added), tokens, length)) return false;
    std::optional<kernels::Chain> longer = as_chain(flow, first, end, tokens, limits);
    return longer && (chain = std::move(longer));
  };
  size_t end = leader + 1;
  while (end < limit && extends(end, leader, end + 1)) ++end;
  for (size_t first = leader; first > begin && extends(first - 1, first - 1, end);) --first;
  return chain;
}

}  // namespace

Chains find_chains(const Dataflow& flow, const Target& target) {
  Chains chains = find_routing(flow, target);
  if (!target.options.has_one_size || !target.profile.threads_cooperate) return chains;
  // The first node that no chain has taken.
  size_t begin = 0;
  for (size_t number = 0; number < flow.size(); number = std::max(number + 1, begin)) {
    const auto next = chains.lower_bound(number);
    const size_t limit = next == chains.end() ? flow.size() : next->first;
    if (limit == number) {
      begin = number + next->second.nodes.size();
    } else if (kernels::leads_chain(flow.node(number))) {
      if (std::optional<kernels::Chain> chain = chain_around(flow, number, begin, limit, target.capabilities)) {
        const size_t first = chain->nodes.data() - &flow.node(0);
        begin = first + chain->nodes.size();
        chains.emplace(first, std::move(*chain));
      }
    }
  }
  return chains;
}

}  // namespace torchwick::compiler
