#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "compiler/legality.h"
#include "compiler/passes.h"
#include "compiler/row_scale.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

using namespace ir::attention;
using ir::Expr;
using ir::Layout;
using ir::Node;
using ir::Term;

bool is_attention(const Node& node) { return node.family == ir::Family::Attention; }

int64_t heads_of(const Node& node) { return node.dims[kBatch] * node.dims[kHeads]; }

int64_t depth_of(const Node& node, Input cache) { return node.dims[cache == kKey ? kDepth : kValueDepth]; }

Expr before_copy(const Dataflow& flow, const Expr& operand, size_t reader) {
  const std::optional<Definition> copy = flow.definition(*operand, reader);
  if (!copy || flow.node(copy->node).family != ir::Family::Map || !flow.inputs_hold(copy->node, reader)) return operand;
  const Expr& source = flow.store(*copy).value;
  return source->is_direct_load() ? reindex(source, copy->order) : operand;
}

// The node that, last before `reader`, writes a whole row for each query in each head of the cache that `reader` loads.
std::optional<size_t> find_append(const Dataflow& flow, size_t reader, Input input) {
  const Node& attention = flow.node(reader);
  const Expr& cache = attention.inputs[input];
  if (!cache->is_load()) return std::nullopt;
  const std::vector<size_t>& writers = flow.writers(cache->buffer);
  const auto after = std::ranges::lower_bound(writers, reader);
  if (after == writers.begin()) return std::nullopt;
  const size_t writer = *(after - 1);
  if (flow.node(writer).family != ir::Family::Map || !flow.can_move(writer, reader)) return std::nullopt;

  const Term& place = *flow.node(writer).stores[0].place;
  const int64_t heads = heads_of(attention);
  const int64_t keys = attention.dims[kKeys];
  const int64_t depth = depth_of(attention, input);
  const int64_t queries = attention.dims[kQueries];
  const int64_t rows = heads * queries;
  if (place.args.empty() || place.dtype != cache->dtype || place.count() != rows * depth || keys < 2)
    return std::nullopt;
  const int64_t step = position_of(depth, cache->index) - position_of(0, cache->index);
  const bool steps_by_keys =
      is_paged(cache) ? place.step == depth : place.step == step && place.reach == step * (keys - 1);
  const Layout first_keys({{heads, keys * depth}, {queries, 0}, {depth, 1}});
  const bool same_rows =
      steps_by_keys && cache->index.size() == 1 && place.index == reindex(cache, {first_keys})->index;
  const Expr& guard = flow.node(writer).stores[0].guard;
  const bool whole_rows =
      constant_along(place.args[0], rows, depth, 1) && (!guard || constant_along(guard, rows, depth, 1));
  return same_rows && whole_rows ? std::optional(writer) : std::nullopt;
}

// Adds the nodes that find, for each row of the mask, its first visible key and the end of its last.
void add_bounds(Node& attention, ir::Graph& graph, std::vector<Node>& nodes) {
  const int64_t keys = attention.dims[kKeys];
  const int64_t batch = attention.dims[kBatch];
  const int64_t queries = attention.dims[kQueries];
  const int64_t heads = attention.dims[kHeads] * attention.dims[kGroup];

  Expr mask = attention.inputs[kMask];
  const int64_t sharing = constant_along(mask, batch, heads, queries * keys) ? heads : 1;
  const int64_t rows = batch * heads / sharing * queries;
  mask = reindex(mask, {ir::narrowing(rows / queries, sharing, queries * keys, 0, 1)});
  const Expr hidden = equal(widened(mask), ir::constant(-std::numeric_limits<float>::infinity()));
  const Expr key = ir::position(Layout({{rows, 0}, {keys, 1}}));

  const auto add = [&](Input input, ir::Op combine, const Expr& candidate, ir::Op tighter) {
    const Expr bound = graph.add_temporary(ir::DType::I32, rows);
    nodes.push_back({.family = ir::Family::Reduce,
                     .dims = {rows, keys},
                     .inputs = {candidate},
                     .stores = {{bound, ir::result(0, ir::DType::I32)}},
                     .combine = combine});
    const Expr shared = reindex(bound, {ir::repeating(rows / queries, sharing, queries)});
    Expr& slot = attention.inputs[input];
    slot = slot ? ir::apply(tighter, {slot, shared}) : shared;
  };
  add(kFirstKey, ir::Op::Minimum, where(hidden, ir::int32(keys), key), ir::Op::Maximum);
  add(kEndKey, ir::Op::Maximum, where(hidden, ir::int32(0), key + ir::int32(1)), ir::Op::Minimum);
}

// Pages list only keys that are there. Other bounds of its own must do where two more bindings may be too many.
bool is_bounded_well_enough(const Node& attention, const Target& target) {
  const bool has_few_bindings = target.capabilities.max_storage_buffers <= Capabilities().max_storage_buffers;
  return attention.inputs[kFirstKey] && (is_paged(attention.inputs[kKey]) || has_few_bindings);
}

}  // namespace

void group_repeated_heads(Dataflow& flow) {
  for (size_t number = 0; number < flow.size(); ++number) {
    if (!is_attention(flow.node(number)) || is_paged(flow.node(number).inputs[kKey])) continue;
    Node node = flow.node(number);
    for (const Input cache : {kKey, kValue}) node.inputs[cache] = before_copy(flow, node.inputs[cache], number);

    for (int64_t repeats = node.dims[kHeads]; repeats > 1; --repeats) {
      if (node.dims[kHeads] % repeats != 0) continue;
      const int64_t heads = heads_of(node) / repeats;
      const auto head_size = [&](Input cache) { return node.dims[kKeys] * depth_of(node, cache); };
      const auto repeated = [&](Input cache) {
        return constant_along(node.inputs[cache], heads, repeats, head_size(cache));
      };
      if (!repeated(kKey) || !repeated(kValue)) continue;
      for (const Input cache : {kKey, kValue}) {
        node.inputs[cache] = reindex(node.inputs[cache], {ir::narrowing(heads, repeats, head_size(cache), 0, 1)});
      }
      node.dims[kHeads] /= repeats;
      node.dims[kGroup] *= repeats;
      flow.replace(number, std::move(node));
      break;
    }
  }
}

void bound_attention_keys(ir::Graph& graph, const Target& target) {
  std::vector<Node> nodes;
  nodes.reserve(graph.nodes.size());
  for (Node& node : graph.nodes) {
    if (is_attention(node) && node.inputs[kMask] && kernels::benefits_from_key_bounds(node, target) &&
        !is_bounded_well_enough(node, target)) {
      add_bounds(node, graph, nodes);
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

void fuse_cache_appends(Dataflow& flow, const Target& target) {
  for (size_t reader = 0; reader < flow.size(); ++reader) {
    if (!is_attention(flow.node(reader))) continue;
    const std::optional<size_t> key = find_append(flow, reader, kKey);
    const std::optional<size_t> value = find_append(flow, reader, kValue);
    // A latent is both, and a dispatch cannot bind what it writes twice.
    if (!key || !value || key == value) continue;

    Node fused = flow.node(reader);
    const auto take = [&](size_t writer, Input input, Output output) {
      fused.stores[output] = flow.node(writer).stores[0];
      fused.inputs[input] = std::exchange(fused.stores[output].value, ir::result(0, ir::DType::F32));
    };
    take(*key, kNewKey, kKeyAppend);
    take(*value, kNewValue, kValueAppend);
    if (!kernels::can_append(fused, target)) continue;
    if (!fits_one_dispatch(fused, flow.graph(), target.capabilities)) continue;
    flow.remove(*key);
    flow.remove(*value);
    flow.replace(reader, std::move(fused));
  }
}

void fuse_head_norms(Dataflow& flow, const Target& target) {
  for (size_t reader = 0; reader < flow.size(); ++reader) {
    if (!is_attention(flow.node(reader)) || !kernels::runs_as_decode(flow.node(reader), target)) continue;
    for (const auto& [input, sum] : {std::pair(kQuery, kQuerySum), std::pair(kNewKey, kNewKeySum)}) {
      Node fused = flow.node(reader);
      const int64_t rows = heads_of(fused) * fused.dims[kQueries] * (input == kQuery ? fused.dims[kGroup] : 1);
      const std::optional<RowScale> scale = find_row_scale(flow, fused.inputs[input], reader, rows, fused.dims[kDepth]);
      if (!scale) continue;
      fused.inputs[sum] = scale->term;
      fused.inputs[input] = rewrite(fused.inputs[input], [&](const Expr& term) {
        return term->is_load() && term->buffer == scale->buffer ? scale->value : term;
      });
      if (!fits_one_dispatch(fused, flow.graph(), target.capabilities)) continue;
      flow.replace(reader, std::move(fused));
      flow.remove_if_unused(scale->node);
    }
  }
}

}  // namespace torchwick::compiler
