#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

// A mat-vec of so many weights spends more on reading wide rows than their writer would on atomics.
constexpr int64_t kManyWeights = 12 * kMiB;

// A large matmul reads its operands many times, so they stay narrow. For a tiled one, only if they can be written in
// whole words, as for tiled attention. So does any large result that is written so.
std::vector<bool> find_narrow_operands(const ir::Graph& graph, const Target& target) {
  using namespace ir::matmul;
  const auto is_matmul = [](const ir::Node& node) { return node.family == ir::Family::Matmul; };
  const auto is_tiled = [&](const ir::Node& node) {
    return is_matmul(node) && !kernels::runs_as_matvec(node, graph, target);
  };
  std::vector<bool> narrow(graph.buffers.size());
  const auto keep_narrow = [&](const ir::Expr& input) {
    visit(input, [&](const ir::Term& term) {
      if (term.is_load()) narrow[term.buffer] = true;
    });
  };
  for (const ir::Node& node : graph.nodes) {
    if (is_tiled(node) || !node.slides.empty()) std::ranges::for_each(node.inputs, keep_narrow);
    if (node.family == ir::Family::Attention && kernels::runs_as_tiles(node, target)) {
      std::for_each(node.inputs.begin(), node.inputs.begin() + ir::attention::kMask, keep_narrow);
    }
    if (node.family == ir::Family::QueryGradient || node.family == ir::Family::KeyGradient) {
      std::for_each(node.inputs.begin(), node.inputs.begin() + ir::attention::kScale, keep_narrow);
    }
    const bool is_large = node.family != ir::Family::Map || kernels::is_large_map(node, target);
    if (target.options.exact_shapes || !is_large || !kernels::writes_whole_words(node, graph, target)) continue;
    for (const ir::BufferId buffer : node.writes()) narrow[buffer] = true;
  }
  for (const ir::Node& node : graph.nodes) {
    const auto is_wanted = [&](ir::BufferId buffer) -> bool { return narrow[buffer]; };
    if (std::ranges::none_of(node.writes(), is_wanted)) continue;
    const bool whole_words = node.family == ir::Family::Map || kernels::writes_whole_words(node, graph, target);
    for (const ir::BufferId buffer : node.writes()) narrow[buffer] = narrow[buffer] && whole_words;
  }
  if (!target.options.exact_shapes || !target.profile.threads_cooperate) return narrow;
  for (const ir::Node& node : graph.nodes) {
    if (!is_matmul(node) || is_tiled(node) || node.dims[kColumns] * node.dims[kDepth] < kManyWeights) continue;
    if (!is_indexed(node.inputs[kRight])) keep_narrow(node.inputs[kLeft]);
  }
  return narrow;
}

// The first and the last dispatch that bind a temporary.
struct Life {
  ir::BufferId buffer;
  size_t first;
  size_t last;
};

std::vector<Life> lives_of_temporaries(const ir::Graph& graph, const std::vector<plan::Dispatch>& dispatches) {
  std::vector<Life> lives;
  std::vector<size_t> places(graph.buffers.size(), SIZE_MAX);
  for (size_t number = 0; number < dispatches.size(); ++number) {
    for (const plan::Binding& binding : dispatches[number].bindings) {
      if (binding.buffer == plan::kFaultBuffer || graph.buffers[binding.buffer].external) continue;
      size_t& place = places[binding.buffer];
      if (place == SIZE_MAX) {
        place = lives.size();
        lives.push_back({binding.buffer, number, number});
      }
      lives[place].last = number;
    }
  }
  return lives;
}

}  // namespace

void widen_temporaries(ir::Graph& graph, const Target& target) {
  std::vector<std::optional<ir::DType>> types(graph.buffers.size());
  std::vector<bool> mixed(graph.buffers.size());
  const auto note = [&](const ir::Term& access) {
    if (!access.is_load()) return;
    if (types[access.buffer].value_or(access.dtype) != access.dtype) mixed[access.buffer] = true;
    types[access.buffer] = access.dtype;
  };
  for (const ir::Node& node : graph.nodes) {
    node.for_each_term(note);
    for (const ir::Store& store : node.stores) {
      if (store.place) note(*store.place);
    }
  }

  const std::vector<bool> narrow = find_narrow_operands(graph, target);
  // Past this size, the extra memory and traffic cost more than the atomics.
  const int64_t largest = std::min(target.capabilities.max_binding_bytes, 64 * kMiB);
  for (size_t id = 0; id < graph.buffers.size(); ++id) {
    ir::Buffer& buffer = graph.buffers[id];
    const int64_t growth = 4 / size_of(types[id].value_or(ir::DType::F32));
    if (buffer.external || mixed[id] || narrow[id] || growth < 2 || buffer.bytes * growth > largest) continue;
    buffer.wide = true;
    buffer.bytes *= growth;
  }
}

plan::Plan assign_memory(const ir::Graph& graph, std::vector<plan::Dispatch> dispatches) {
  plan::Plan plan;
  std::vector<ir::BufferId> numbers(graph.buffers.size());
  for (size_t id = 0; id < graph.buffers.size(); ++id) {
    if (graph.buffers[id].external) numbers[id] = static_cast<ir::BufferId>(plan.argument_count++);
  }

  std::vector<Life> lives = lives_of_temporaries(graph, dispatches);
  // In the order of their use, a small one with a long life would keep a large buffer from the next large one.
  std::ranges::stable_sort(lives, std::greater(), [&](const Life& life) { return graph.buffers[life.buffer].bytes; });
  // For each scratch buffer, the last dispatch of each of its tenants, by their first.
  std::vector<std::map<size_t, size_t>> tenants;
  for (const Life& life : lives) {
    const auto is_free = [&](const std::map<size_t, size_t>& spans) {
      const auto later = spans.upper_bound(life.last);
      return later == spans.begin() || std::prev(later)->second < life.first;
    };
    // The smallest that is free.
    size_t scratch = std::find_if(tenants.rbegin(), tenants.rend(), is_free).base() - tenants.begin();
    if (scratch == 0) {
      plan.scratch_bytes.push_back(graph.buffers[life.buffer].bytes);
      tenants.emplace_back();
      scratch = tenants.size();
    }
    tenants[scratch - 1].emplace(life.first, life.last);
    numbers[life.buffer] = static_cast<ir::BufferId>(plan.argument_count + scratch - 1);
  }

  for (plan::Dispatch& dispatch : dispatches) {
    for (plan::Binding& binding : dispatch.bindings) {
      if (binding.buffer != plan::kFaultBuffer) binding.buffer = numbers[binding.buffer];
    }
  }
  plan.dispatches = std::move(dispatches);
  return plan;
}

}  // namespace torchwick::compiler
