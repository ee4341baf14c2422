#include "compiler/dataflow.h"

#include <algorithm>
#include <utility>

namespace torchwick::compiler {
namespace {

bool any_between(const std::vector<size_t>& sorted, size_t one, size_t other) {
  const auto next = std::ranges::upper_bound(sorted, std::min(one, other));
  return next != sorted.end() && *next < std::max(one, other);
}

void insert_sorted(std::vector<size_t>& sorted, size_t value) {
  sorted.insert(std::ranges::upper_bound(sorted, value), value);
}

}  // namespace

Dataflow::Dataflow(ir::Graph& graph) : graph_(graph), readers_(graph.buffers.size()), writers_(graph.buffers.size()) {
  for (size_t number = 0; number < size(); ++number) {
    for (const ir::BufferId buffer : node(number).reads()) readers_[buffer].push_back(number);
    for (const ir::BufferId buffer : node(number).writes()) writers_[buffer].push_back(number);
  }
}

std::optional<Definition> Dataflow::definition(const ir::Term& load, size_t reader) const {
  if (!load.is_direct_load() || writers(load.buffer).size() != 1) return std::nullopt;
  const size_t writer = writers(load.buffer)[0];
  if (writer >= reader || std::ranges::binary_search(readers(load.buffer), writer)) return std::nullopt;

  const std::vector<ir::Store>& stores = node(writer).stores;
  const auto store = std::ranges::find_if(stores, [&](auto& s) { return s.place && s.place->buffer == load.buffer; });
  const ir::Term& place = *store->place;
  if (store->guard || !place.is_direct_load() || place.index.size() > 1 || place.dtype != load.dtype)
    return std::nullopt;
  const std::optional<ir::Layout> inverse = place.index[0].inverse();
  if (!inverse || load.end_byte() > place.end_byte()) return std::nullopt;
  return Definition{writer, static_cast<size_t>(store - stores.begin()), ir::chain(load.index, {*inverse})};
}

bool Dataflow::is_private(ir::BufferId buffer, size_t reader) const {
  return !graph_.buffers[buffer].external && readers(buffer).size() == 1 && readers(buffer)[0] == reader;
}

bool Dataflow::is_written_between(ir::BufferId buffer, size_t one, size_t other) const {
  return any_between(writers(buffer), one, other);
}

bool Dataflow::is_read_between(ir::BufferId buffer, size_t one, size_t other) const {
  return any_between(readers(buffer), one, other);
}

bool Dataflow::inputs_hold(size_t node, size_t until) const {
  return std::ranges::none_of(this->node(node).reads(),
                              [&](auto buffer) { return is_written_between(buffer, node, until); });
}

bool Dataflow::can_move(size_t node, size_t to) const {
  return inputs_hold(node, to) && std::ranges::none_of(this->node(node).writes(), [&](auto buffer) {
           return is_written_between(buffer, node, to) || is_read_between(buffer, node, to);
         });
}

void Dataflow::replace(size_t number, ir::Node node) {
  ir::Node& slot = graph_.nodes[number];
  for (const ir::BufferId buffer : slot.reads()) std::erase(readers_[buffer], number);
  for (const ir::BufferId buffer : slot.writes()) std::erase(writers_[buffer], number);
  slot = std::move(node);
  for (const ir::BufferId buffer : slot.reads()) insert_sorted(readers_[buffer], number);
  for (const ir::BufferId buffer : slot.writes()) insert_sorted(writers_[buffer], number);
}

void Dataflow::remove_if_unused(size_t number) {
  const auto unused = [&](ir::BufferId buffer) { return !graph_.buffers[buffer].external && readers(buffer).empty(); };
  if (std::ranges::all_of(node(number).writes(), unused)) remove(number);
}

void Dataflow::rename(ir::BufferId from, ir::BufferId to) {
  std::vector<size_t> users = readers(from);
  users.insert(users.end(), writers(from).begin(), writers(from).end());
  for (const size_t user : users) {
    ir::Node renamed = node(user);
    rename_buffer(renamed, from, to);
    replace(user, std::move(renamed));
  }
}

std::vector<const ir::Term*> loads_of(const ir::Node& node) {
  std::vector<const ir::Term*> loads;
  node.for_each_term([&](const ir::Term& term) {
    if (term.is_load() && std::ranges::find(loads, &term) == loads.end()) loads.push_back(&term);
  });
  return loads;
}

void rename_buffer(ir::Node& node, ir::BufferId from, ir::BufferId to) {
  const auto renamed = [&](const ir::Expr& expr) {
    if (!expr->is_load() || expr->buffer != from) return expr;
    ir::Term term = *expr;
    term.buffer = to;
    return ir::Expr(std::move(term));
  };
  node.rewrite(renamed);
  for (ir::Store& store : node.stores) {
    if (store.place) store.place = renamed(store.place);
  }
}

}  // namespace torchwick::compiler
