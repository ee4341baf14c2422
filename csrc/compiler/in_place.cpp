#include <optional>
#include <vector>

#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

struct Copy {
  ir::BufferId from;
  ir::BufferId to;
};

// A node that copies all of one buffer to the same positions in another of its size.
std::optional<Copy> as_whole_copy(const ir::Node& node, const ir::Graph& graph) {
  if (node.family != ir::Family::Map || node.stores.size() != 1) return std::nullopt;
  const auto& [place, value, guard] = node.stores[0];
  if (guard || !place->is_direct_load() || !value->is_direct_load()) return std::nullopt;
  if (place->index != value->index || place->dtype != value->dtype || place->buffer == value->buffer)
    return std::nullopt;
  const int64_t bytes = place->count() * size_of(place->dtype);
  if (graph.buffers[place->buffer].bytes != bytes || graph.buffers[value->buffer].bytes != bytes) return std::nullopt;
  return Copy{value->buffer, place->buffer};
}

bool is_used_between(const Dataflow& flow, ir::BufferId buffer, size_t one, size_t other) {
  return flow.is_read_between(buffer, one, other) || flow.is_written_between(buffer, one, other);
}

bool is_first_use(const Dataflow& flow, ir::BufferId written, size_t number) {
  const std::vector<size_t>& readers = flow.readers(written);
  return flow.writers(written).front() == number && (readers.empty() || readers.front() > number);
}

// The node that copies `copy.to` back to where it came from, if nothing could tell that the two were one all along.
std::optional<size_t> find_copy_back(const Dataflow& flow, const Copy& copy, size_t first) {
  if (flow.graph().buffers[copy.to].external) return std::nullopt;
  const size_t last = flow.writers(copy.from).empty() ? 0 : flow.writers(copy.from).back();
  if (last <= first || is_used_between(flow, copy.from, first, last)) return std::nullopt;
  const std::optional<Copy> back = as_whole_copy(flow.node(last), flow.graph());
  if (!back || back->from != copy.to || flow.writers(copy.to).back() > last) return std::nullopt;
  return last;
}

}  // namespace

// From the end, so that a chain of writes shrinks to one copy before that copy meets its way back.
void restore_in_place_writes(Dataflow& flow) {
  const ir::Graph& graph = flow.graph();
  for (size_t number = flow.size(); number-- > 0;) {
    const std::optional<Copy> copy = as_whole_copy(flow.node(number), graph);
    if (!copy || flow.writers(copy->to).size() < 2 || !is_first_use(flow, copy->to, number)) continue;

    if (!graph.buffers[copy->from].external && !is_used_between(flow, copy->from, number, flow.size())) {
      // The source has few users and the end of a long chain has many, so the source is the one to rename.
      flow.remove(number);
      flow.rename(copy->from, copy->to);
    } else if (const std::optional<size_t> back = find_copy_back(flow, *copy, number)) {
      flow.remove(*back);
      flow.remove(number);
      flow.rename(copy->to, copy->from);
    }
  }
}

}  // namespace torchwick::compiler
