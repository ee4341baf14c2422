#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::rowwise;

constexpr int kChainThreads = 256;
constexpr int64_t kMostMapped = 4096;
constexpr int64_t kLongestRow = 8192;
constexpr int64_t kMostTokens = 256;

// The threads that share a row. Each waits for its loads in turn, so a long row wants as many as there may be.
int64_t lanes_for(const ir::Node& node, int64_t tokens, const Capabilities& capabilities) {
  const auto length = static_cast<uint64_t>(node.dims[kLength]);
  const int wide = std::min(capabilities.max_workgroup_threads, 32 * capabilities.min_subgroup_size);
  const auto most = std::bit_floor<uint64_t>(std::max(wide, kChainThreads));
  // One thread adds up a short row's totals, so about the square root of the length is the fastest.
  const uint64_t wanted = leads_chain(node) ? std::bit_floor(length) : uint64_t{1} << (std::bit_width(length) / 2);
  return static_cast<int64_t>(std::min(wanted, most / (node.dims[kRows] / tokens)));
}

int64_t threads_for(const ir::Node& node, int64_t tokens, const Capabilities& capabilities) {
  return node.family == ir::Family::Reduce ? node.dims[kRows] / tokens * lanes_for(node, tokens, capabilities) : 0;
}

Results results_of(const ir::Node& node) {
  if (node.family != ir::Family::Reduce) return {};
  return {ir::result(0, compute_type(node.inputs[0]->dtype))};
}

void add_reduction(Hooks& hooks, const ir::Node& node, size_t stage, int64_t tokens, int64_t lanes) {
  const int64_t rows = node.dims[kRows] / tokens;
  const int64_t length = node.dims[kLength];
  hooks.add_fold(fmt::format("_{}", stage), node);
  hooks.define(fmt::format("ROWS_{}", stage), rows);
  hooks.define(fmt::format("LENGTH_{}", stage), length);
  hooks.define(fmt::format("LANES_{}", stage), lanes);
  hooks.define(fmt::format("IS_LONG_{}", stage), leads_chain(node));
  // As constants, these would let the driver unroll the loops into code that takes longer to fetch than to run.
  hooks.add_parameter(fmt::format("length_{}", stage), length);
  hooks.add_parameter(fmt::format("lanes_{}", stage), lanes);
}

// Returns the store's units for one token. Whole words need no atomics, but then no other store may share the buffer.
int64_t add_store(Hooks& hooks, const std::string& name, const ir::Store& store, const ir::Node& node,
                  const Chain& chain) {
  const ir::Term& place = *store.place;
  const auto writes_it = [&](const ir::Node& other) { return std::ranges::count(other.writes(), place.buffer) > 0; };
  const bool has_own_words = place.first_element() % 4 == 0 && place.count() / chain.tokens % 4 == 0 &&
                             std::ranges::count_if(chain.nodes, writes_it) == 1 &&
                             std::ranges::count(chain.locals, place.buffer) == 0;
  if (has_own_words && node.family == ir::Family::Map) return hooks.add_unit_store(name, store) / chain.tokens;
  hooks.add_store(name, store, results_of(node));
  return place.count() / chain.tokens;
}

}  // namespace

bool leads_chain(const ir::Node& node) {
  return node.family == ir::Family::Reduce && node.dims[kRows] <= kMostTokens && node.dims[kLength] > kChainThreads &&
         node.dims[kLength] <= kLongestRow;
}

bool fits_chain(const ir::Node& node, int64_t tokens, int64_t longest_row) {
  const auto divides = [&](int64_t count, int64_t most) { return count % tokens == 0 && count / tokens <= most; };
  if (leads_chain(node)) return node.dims[kRows] == tokens && node.dims[kLength] <= longest_row;
  if (node.family == ir::Family::Reduce)
    return divides(node.dims[kRows], kChainThreads) && node.dims[kLength] <= kChainThreads;
  return node.family == ir::Family::Map && std::ranges::all_of(node.stores, [&](const ir::Store& store) {
           return divides(store.place->count(), std::max(kMostMapped, longest_row));
         });
}

int64_t chain_workgroup_bytes(const ir::Node& node, int64_t tokens, const Capabilities& capabilities) {
  if (node.family != ir::Family::Reduce) return 0;
  return threads_for(node, tokens, capabilities) * std::max<int64_t>(size_of(node.inputs[0]->dtype), 4);
}

void lower_chain(const Chain& chain, Lowering& lowering) {
  const Capabilities& capabilities = lowering.target.capabilities;
  int64_t threads = kChainThreads;
  for (const ir::Node& node : chain.nodes) threads = std::max(threads, threads_for(node, chain.tokens, capabilities));
  Hooks hooks(lowering.graph, lowering.target, {"chain"}, static_cast<int>(round_up(threads, 64)));
  hooks.fix_sizes();
  hooks.keep_in_workgroup(chain.locals, chain.tokens);
  hooks.define("ONE_TOKEN", chain.tokens == 1);
  hooks.define("STAGES", std::ssize(chain.nodes));
  const auto changes_in_storage = [&](ir::BufferId buffer) {
    const auto writes = [&](const ir::Node& node) { return std::ranges::count(node.writes(), buffer) > 0; };
    return std::ranges::count(chain.locals, buffer) == 0 && std::ranges::any_of(chain.nodes, writes);
  };

  for (size_t n = 0; n < chain.nodes.size(); ++n) {
    const ir::Node& node = chain.nodes[n];
    hooks.define(fmt::format("FOLDS_{}", n), node.family == ir::Family::Reduce);
    hooks.define(fmt::format("STORES_{}", n), std::ssize(node.stores));
    const bool shared =
        std::ranges::any_of(node.writes(), changes_in_storage) || std::ranges::any_of(node.reads(), changes_in_storage);
    hooks.define(fmt::format("USES_STORAGE_{}", n), shared && n + 1 < chain.nodes.size());
    for (size_t s = 0; s < node.stores.size(); ++s) {
      const int64_t units = add_store(hooks, fmt::format("store_{}_{}", n, s), node.stores[s], node, chain);
      hooks.define(fmt::format("COUNT_{}_{}", n, s), units);
    }
  }
  hooks.write_stores();
  for (size_t n = 0; n < chain.nodes.size(); ++n) {
    const ir::Node& node = chain.nodes[n];
    if (node.family != ir::Family::Reduce) continue;
    add_reduction(hooks, node, n, chain.tokens, lanes_for(node, chain.tokens, capabilities));
  }
  lowering.dispatches.push_back(hooks.finish(fmt::format("chain_{}", chain.nodes.size()), chain.tokens));
}

}  // namespace torchwick::kernels
