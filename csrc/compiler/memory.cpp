#include <algorithm>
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
  constexpr ir::BufferId kUnassigned = -1;
  plan::Plan plan;
  std::vector<ir::BufferId> numbers(graph.buffers.size(), kUnassigned);
  for (size_t id = 0; id < graph.buffers.size(); ++id) {
    if (graph.buffers[id].external) numbers[id] = static_cast<ir::BufferId>(plan.argument_count++);
  }

  std::vector<const plan::Binding*> last_use(graph.buffers.size());
  for (const plan::Dispatch& dispatch : dispatches) {
    for (const plan::Binding& binding : dispatch.bindings) {
      if (binding.buffer != plan::kFaultBuffer) last_use[binding.buffer] = &binding;
    }
  }

  std::multimap<int64_t, ir::BufferId> idle;
  const auto scratch_bytes = [&](ir::BufferId number) -> int64_t& {
    return plan.scratch_bytes[number - plan.argument_count];
  };
  const auto take_scratch = [&](int64_t bytes) {
    if (idle.empty()) {
      plan.scratch_bytes.push_back(bytes);
      return static_cast<ir::BufferId>(plan.argument_count + plan.scratch_bytes.size() - 1);
    }
    // Where none fits, the largest grows. Otherwise ever longer temporaries would each get a buffer.
    const ir::BufferId number = idle.extract(idle.lower_bound(std::min(bytes, idle.rbegin()->first))).mapped();
    scratch_bytes(number) = std::max(scratch_bytes(number), bytes);
    return number;
  };

  for (plan::Dispatch& dispatch : dispatches) {
    std::vector<ir::BufferId> finished;
    for (plan::Binding& binding : dispatch.bindings) {
      const ir::BufferId id = binding.buffer;
      if (id == plan::kFaultBuffer) continue;
      if (numbers[id] == kUnassigned) numbers[id] = take_scratch(graph.buffers[id].bytes);
      if (!graph.buffers[id].external && last_use[id] == &binding) finished.push_back(numbers[id]);
      binding.buffer = numbers[id];
    }
    for (const ir::BufferId number : finished) idle.emplace(scratch_bytes(number), number);
  }
  plan.dispatches = std::move(dispatches);
  return plan;
}

}  // namespace torchwick::compiler
