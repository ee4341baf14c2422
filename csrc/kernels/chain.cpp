#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

using namespace ir::rowwise;

constexpr int kThreads = 256;
constexpr int64_t kMostMapped = 4096;

Results results_of(const ir::Node& node) {
  if (node.family != ir::Family::Reduce) return {};
  return {ir::result(0, compute_type(node.inputs[0]->dtype))};
}

void add_reduction(Hooks& hooks, const ir::Node& node, size_t stage, int64_t tokens) {
  const int64_t rows = node.dims[kRows] / tokens;
  const int64_t length = node.dims[kLength];
  hooks.add_fold(fmt::format("_{}", stage), node);
  hooks.define(fmt::format("ROWS_{}", stage), rows);
  hooks.define(fmt::format("LENGTH_{}", stage), length);
  // One thread adds up the lanes' totals, so about the square root of the length is the fastest.
  const int64_t balanced = int64_t{1} << (std::bit_width(static_cast<uint64_t>(length)) / 2);
  const int64_t lanes = std::min(balanced, kThreads / rows);
  hooks.define(fmt::format("LANES_{}", stage), lanes);
  // As constants, these would let the driver unroll the loops into code that takes longer to fetch than to run.
  hooks.add_parameter(fmt::format("length_{}", stage), length);
  hooks.add_parameter(fmt::format("lanes_{}", stage), lanes);
}

}  // namespace

bool fits_chain(const ir::Node& node, int64_t tokens) {
  const auto divides = [&](int64_t count, int64_t most) { return count % tokens == 0 && count / tokens <= most; };
  if (node.family == ir::Family::Reduce) return divides(node.dims[kRows], kThreads) && node.dims[kLength] <= kThreads;
  return node.family == ir::Family::Map && std::ranges::all_of(node.stores, [&](const ir::Store& store) {
           return divides(store.place->count(), kMostMapped);
         });
}

int64_t chain_workgroup_bytes(const ir::Node& node) {
  if (node.family != ir::Family::Reduce) return 0;
  return kThreads * std::max<int64_t>(size_of(node.inputs[0]->dtype), 4);
}

void lower_chain(const Chain& chain, Lowering& lowering) {
  Hooks hooks(lowering.graph, lowering.target, {"chain"}, kThreads);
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
      hooks.add_store(fmt::format("store_{}_{}", n, s), node.stores[s], results_of(node));
      hooks.define(fmt::format("COUNT_{}_{}", n, s), node.stores[s].place->count() / chain.tokens);
    }
  }
  hooks.write_stores();
  for (size_t n = 0; n < chain.nodes.size(); ++n) {
    if (chain.nodes[n].family == ir::Family::Reduce) add_reduction(hooks, chain.nodes[n], n, chain.tokens);
  }
  lowering.dispatches.push_back(hooks.finish(fmt::format("chain_{}", chain.nodes.size()), chain.tokens));
}

}  // namespace torchwick::kernels
