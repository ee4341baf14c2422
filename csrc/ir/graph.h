#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ir/blocks.h"
#include "ir/expr.h"
#include "ir/families.h"

namespace torchwick::ir {

struct Buffer {
  int64_t bytes;
  // An input or output of the graph. The rest are temporaries, which the compiler may remove.
  bool external = false;
  // Holds each 1- or 2-byte element in a word of its own.
  bool wide = false;
  // Holds quantised floats, and is only read. Loads still count in elements.
  const BlockFormat* format = nullptr;
};

// Writes `value` to the elements that the load `place` would read, wherever `guard`, if there is one, holds.
struct Store {
  Expr place;
  Expr value;
  Expr guard = {};
};

Store reindex(const Store& store, const IndexMap& map);

// Such a right operand of a matmul picks its matrix by an offset, and is zero where that is negative. The offset is
// the same for all columns, and with several rows, for all of the depth too.
namespace matmul {
inline bool is_indexed(const Expr& right) { return right->is_load() && !right->args.empty(); }
}  // namespace matmul

// Such keys and values lie in pages, which both find by the same offsets. A page is one `step` long.
namespace attention {
inline bool is_paged(const Expr& cache) { return cache->is_load() && !cache->args.empty(); }
}  // namespace attention

// One kernel's work. A store without a place is absent, and a node with no other is dead.
struct Node {
  Family family = Family::Map;
  std::vector<int64_t> dims = {};
  std::vector<Expr> inputs = {};
  std::vector<Store> stores = {};
  Op combine = Op::Add;
  int64_t run_length = 0;
  int64_t kept = 0;
  float scale = 1;
  // Whether matmuls may round f32 operands to the 11 significant bits of f16.
  bool may_round = false;
  std::vector<convolution::Slide> slides = {};

  bool dead() const;
  const FamilyRules& rules() const { return rules_of(family); }
  const InputRule& input_rule(size_t input) const;
  const StoreRule& store_rule(size_t store) const;

  void for_each_expr(const std::function<void(Expr&)>& change);
  // Replaces terms as `rewrite` does, in all that the node evaluates.
  void rewrite(const std::function<Expr(const Expr&)>& change);
  // Every term that the node evaluates: the offsets of its places, but not the places themselves.
  void for_each_term(const std::function<void(const Term&)>& visitor) const;
  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;
};

Node map(Store store);

// Nodes run in order, and may write a buffer more than once.
struct Graph {
  std::vector<Buffer> buffers;
  std::vector<Node> nodes;

  BufferId add_buffer(int64_t bytes, bool external, const BlockFormat* format = nullptr);
  // A load of all of a new temporary.
  Expr add_temporary(DType dtype, int64_t count);
};

void add_to_key(const Node& node, Key& key);
void add_to_key(const Graph& graph, Key& key);

// The value that changes nothing when `combine` folds it in.
Expr identity_of(Op combine, DType dtype);

}  // namespace torchwick::ir
