#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "compiler/passes.h"

namespace torchwick::compiler {

void remove_dead_nodes(ir::Graph& graph) {
  std::vector<bool> needed(graph.buffers.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto unneeded = [&](const ir::Store& store) {
      return !store.place || !(graph.buffers[store.place->buffer].external || needed[store.place->buffer]);
    };
    if (!node->rules().stores_have_roles) {
      std::erase_if(node->stores, unneeded);
    } else if (std::ranges::all_of(node->stores, unneeded)) {
      node->stores.clear();
    }
    for (size_t s = 0; s < node->stores.size(); ++s) {
      if (node->store_rule(s).is_optional && unneeded(node->stores[s])) node->stores[s] = {};
    }
    if (node->dead()) continue;
    for (const ir::BufferId buffer : node->reads()) needed[buffer] = true;
  }
  std::erase_if(graph.nodes, [](const ir::Node& node) { return node.dead(); });
}

void merge_duplicates(ir::Graph& graph) {
  std::vector<int> total_writes(graph.buffers.size());
  for (const ir::Node& node : graph.nodes) {
    for (const ir::BufferId buffer : node.writes()) ++total_writes[buffer];
  }

  std::vector<int> writes_so_far(graph.buffers.size());
  std::vector<ir::BufferId> twin(graph.buffers.size());
  std::iota(twin.begin(), twin.end(), 0);
  std::unordered_map<std::string, ir::BufferId> computed;
  for (ir::Node& node : graph.nodes) {
    for (const ir::BufferId buffer : node.reads()) {
      if (twin[buffer] != buffer) rename_buffer(node, buffer, twin[buffer]);
    }
    const std::vector<ir::BufferId> outputs = node.writes();
    const ir::BufferId output = outputs[0];
    if (outputs.size() == 1 && total_writes[output] == 1 && !graph.buffers[output].external) {
      ir::Node anonymous = node;
      rename_buffer(anonymous, output, -1);
      Key key;
      add_to_key(anonymous, key);
      key.add(graph.buffers[output].bytes);
      for (const ir::BufferId buffer : node.reads()) key.add(writes_so_far[buffer]);
      twin[output] = computed.try_emplace(key.bytes(), output).first->second;
      if (twin[output] != output) node = {};
    }
    for (const ir::BufferId buffer : outputs) ++writes_so_far[buffer];
  }
}

}  // namespace torchwick::compiler
