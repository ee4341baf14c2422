#include <algorithm>

#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

bool writes_every_other(const ir::Node& node, int64_t start, int64_t bytes) {
  if (node.family != ir::Family::Map || node.stores.size() != 1 || node.stores[0].guard) return false;
  const ir::Term& place = *node.stores[0].place;
  return place.is_direct_load() && 2 * place.count() * size_of(place.dtype) == bytes &&
         place.index == ir::IndexMap{ir::Layout({{place.count(), 2}}, start)};
}

}  // namespace

void join_interleaved_writes(Dataflow& flow, const Target& target) {
  const std::vector<ir::Buffer>& buffers = flow.graph().buffers;
  for (ir::BufferId buffer = 0; buffer < std::ssize(buffers); ++buffer) {
    if (flow.writers(buffer).size() != 2) continue;
    const size_t first = flow.writers(buffer)[0];
    const size_t second = flow.writers(buffer)[1];
    const int64_t bytes = buffers[buffer].bytes;
    if (!writes_every_other(flow.node(first), 0, bytes) || !writes_every_other(flow.node(second), 1, bytes)) continue;
    const ir::Store& even = flow.node(first).stores[0];
    const ir::Store& odd = flow.node(second).stores[0];
    if (even.place->dtype != odd.place->dtype || !flow.can_move(first, second)) continue;

    const int64_t pairs = even.place->count();
    ir::Node joined = ir::map({ir::load(buffer, even.place->dtype, ir::Layout::contiguous(2 * pairs)),
                               ir::concat({even.value, odd.value}, {1, 1}, pairs)});
    // A concatenation cannot be cut into windows.
    const auto is_whole_and_apart = [&](ir::BufferId read) {
      return read != buffer && std::max(buffers[read].bytes, bytes) <= target.capabilities.max_binding_bytes;
    };
    if (!std::ranges::all_of(joined.reads(), is_whole_and_apart)) continue;
    flow.remove(first);
    flow.replace(second, std::move(joined));
  }
}

}  // namespace torchwick::compiler
