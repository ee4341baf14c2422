#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace torchwick::compiler {

// The one store that gives a buffer all its contents.
struct Definition {
  size_t node;
  size_t store;
  // From the number of an element in the load's domain to the number of the store's element that wrote it.
  ir::IndexMap order;

  bool keeps_order() const { return order.size() == 1 && order[0].is_identity(); }
};

// Who reads and writes each buffer. Passes change the graph through it, so that it stays true. Nodes keep their
// numbers: a removed one is left dead.
class Dataflow {
 public:
  explicit Dataflow(ir::Graph& graph);

  ir::Graph& graph() const { return graph_; }
  size_t size() const { return graph_.nodes.size(); }
  const ir::Node& node(size_t number) const { return graph_.nodes[number]; }
  const ir::Store& store(const Definition& definition) const { return node(definition.node).stores[definition.store]; }
  const std::vector<size_t>& readers(ir::BufferId buffer) const { return readers_[buffer]; }
  const std::vector<size_t>& writers(ir::BufferId buffer) const { return writers_[buffer]; }

  std::optional<Definition> definition(const ir::Term& load, size_t reader) const;
  // Whether nothing but `reader` can see the buffer.
  bool is_private(ir::BufferId buffer, size_t reader) const;
  // These look at the nodes strictly between two numbers, given in either order.
  bool is_written_between(ir::BufferId buffer, size_t one, size_t other) const;
  bool is_read_between(ir::BufferId buffer, size_t one, size_t other) const;
  bool inputs_hold(size_t node, size_t until) const;
  bool can_move(size_t node, size_t to) const;

  void replace(size_t number, ir::Node node);
  void remove(size_t number) { replace(number, {}); }
  void remove_if_unused(size_t number);
  void rename(ir::BufferId from, ir::BufferId to);

 private:
  ir::Graph& graph_;
  std::vector<std::vector<size_t>> readers_;
  std::vector<std::vector<size_t>> writers_;
};

// The loads in a node, each once.
std::vector<const ir::Term*> loads_of(const ir::Node& node);
// Points every load and store of one buffer at another.
void rename_buffer(ir::Node& node, ir::BufferId from, ir::BufferId to);

}  // namespace torchwick::compiler
