#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ir/blocks.h"
#include "ir/expr.h"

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

// The kernel families. Each names its dimensions and its inputs below; `input_dims` and `store_dims` say which
// dimensions make up the domain of each.
enum class Family : uint8_t { Map, Reduce, Scan, Merge, Matmul, Attention };

// Reduce folds each row with `Node::combine`, and Scan yields that fold's running values. Merge takes rows made of
// sorted runs, and yields where in its row each key goes when pairs of runs are merged.
namespace rowwise {
enum Dim : uint8_t { kRows, kLength };
}

// Result k is the product of the left operand with input k, for any k from kRight on. Result kRowSum is the sum of that
// input, if present, along each row. Each store takes right operands with as many columns as it has itself.
// kRowIsUsed, if present, holds for some first rows of each batch. A kernel may yield zeros for the others.
namespace matmul {
enum Dim : uint8_t { kBatch, kRows, kColumns, kDepth };
enum Input : uint8_t { kLeft, kRowSum, kRowIsUsed, kRight };
// Such a right operand picks its matrix by an offset, and is zero where that is negative. The offset is the same for
// all columns, and with several rows, for all of the depth too.
inline bool is_indexed(const Expr& right) { return right->is_load() && !right->args.empty(); }
}  // namespace matmul

// Query heads come in groups that share one head of keys and values. A query sees the keys from kFirstKey to before
// kEndKey, with kMask added to its scores. With one query a head, the node can also append a key and a value to the
// tensors that it reads, and kQuery and kNewKey may use result 0: their head's sum of kQuerySum or kNewKeySum.
namespace attention {
enum Dim : uint8_t { kBatch, kHeads, kGroup, kQueries, kKeys, kDepth, kValueDepth };
enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kFirstKey,
  kEndKey,
  kQuerySum,
  kNewKey,
  kNewKeySum,
  kNewValue,
  kInputCount
};
enum Output : uint8_t { kOutput, kLogSumExp, kKeyAppend, kValueAppend, kOutputCount };
// Both depths are multiples of 4, and at most this.
constexpr int64_t kMaxDepth = 512;
// Such keys and values lie in pages, which both find by the same offsets. A page is one `step` long.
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
  float scale = 1;
  // Whether products may round f32 operands to the 11 significant bits of f16.
  bool may_round = false;

  bool dead() const;
  std::span<const uint8_t> input_dims(size_t input) const;
  std::span<const uint8_t> store_dims(size_t store) const;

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
