#include "ir/graph.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

namespace torchwick::ir {
namespace {

void add_once(std::vector<BufferId>& buffers, BufferId buffer) {
  if (std::ranges::find(buffers, buffer) == buffers.end()) buffers.push_back(buffer);
}

}  // namespace

Store reindex(const Store& store, const IndexMap& map) {
  return {reindex(store.place, map), reindex(store.value, map), reindex(store.guard, map)};
}

bool Node::dead() const {
  return std::ranges::none_of(stores, [](const Store& store) { return static_cast<bool>(store.place); });
}

const InputRule& Node::input_rule(size_t input) const {
  return rules().inputs[std::min(input, rules().inputs.size() - 1)];
}

const StoreRule& Node::store_rule(size_t store) const {
  return rules().stores[std::min(store, rules().stores.size() - 1)];
}

void Node::for_each_expr(const std::function<void(Expr&)>& change) {
  for (Expr& input : inputs) {
    if (input) change(input);
  }
  for (Store& store : stores) {
    if (!store.place) continue;
    change(store.value);
    if (store.guard) change(store.guard);
    if (store.place->args.empty()) continue;
    Expr offset = store.place->args[0];
    change(offset);
    store.place = offset_by(store.place, offset, store.place->step, store.place->reach);
  }
}

void Node::rewrite(const std::function<Expr(const Expr&)>& change) {
  for_each_expr([&](Expr& expr) { expr = ir::rewrite(expr, change); });
}

void Node::for_each_term(const std::function<void(const Term&)>& visitor) const {
  for (const Expr& input : inputs) visit(input, visitor);
  for (const Store& store : stores) {
    if (!store.place) continue;
    visit(store.value, visitor);
    visit(store.guard, visitor);
    for (const Expr& offset : store.place->args) visit(offset, visitor);
  }
}

std::vector<BufferId> Node::reads() const {
  std::vector<BufferId> buffers;
  for_each_term([&](const Term& term) {
    if (term.is_load()) add_once(buffers, term.buffer);
  });
  return buffers;
}

std::vector<BufferId> Node::writes() const {
  std::vector<BufferId> buffers;
  for (const Store& store : stores) {
    if (store.place) add_once(buffers, store.place->buffer);
  }
  return buffers;
}

Node map(Store store) {
  Node node{.dims = {store.place->count()}};
  node.stores.push_back(std::move(store));
  return node;
}

BufferId Graph::add_buffer(int64_t bytes, bool external, const BlockFormat* format) {
  buffers.push_back({.bytes = bytes, .external = external, .format = format});
  return static_cast<BufferId>(buffers.size() - 1);
}

Expr Graph::add_temporary(DType dtype, int64_t count) {
  return load(add_buffer(count * size_of(dtype), false), dtype, Layout::contiguous(count));
}

void add_to_key(const Node& node, Key& key) {
  key.add(node.family, node.combine, node.run_length, node.kept, std::bit_cast<uint32_t>(node.scale), node.may_round,
          node.inputs.size(), node.stores.size());
  for (const int64_t size : node.dims) key.add(size);
  if (!node.slides.empty()) key.add(node.slides.size());
  for (const convolution::Slide& slide : node.slides) key.add(slide.stride, slide.dilation, slide.padding);
  for (const Expr& input : node.inputs) add_to_key(input, key);
  for (const Store& store : node.stores) {
    add_to_key(store.place, key);
    add_to_key(store.value, key);
    add_to_key(store.guard, key);
  }
}

void add_to_key(const Graph& graph, Key& key) {
  key.add(graph.buffers.size());
  for (const Buffer& buffer : graph.buffers)
    key.add(buffer.bytes, buffer.external, reinterpret_cast<intptr_t>(buffer.format));
  for (const Node& node : graph.nodes) add_to_key(node, key);
}

Expr identity_of(Op combine, DType dtype) {
  if (combine == Op::Add || combine == Op::Mul) return constant(combine == Op::Mul ? 1 : 0, dtype);
  const bool lowest = combine == Op::Maximum;
  const auto extreme = [&]<class T>(T) {
    return lowest ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max();
  };
  switch (dtype) {
    case DType::F32: return constant((lowest ? -1.0F : 1.0F) * std::numeric_limits<float>::infinity());
    case DType::I64: return constant(extreme(int64_t{}), dtype);
    case DType::Bool: return constant(lowest ? 0 : 1, dtype);
    default: return constant(extreme(int32_t{}), dtype);
  }
}

}  // namespace torchwick::ir
