#include "kernels/kernels.h"

#include <algorithm>

#include "kernels/codegen/expr_writer.h"
#include "kernels/rowwise/quantize.h"
#include "kernels/work.h"

namespace torchwick::kernels {
namespace {

void lower_by_family(const ir::Node& node, Lowering& lowering) {
  if (writes_blocks(node, lowering.graph)) return lower_quantize(node, lowering);
  switch (node.family) {
    case ir::Family::Map: return lower_map(node, lowering, is_large_map(node, lowering.target));
    case ir::Family::Reduce: return lower_reduce(node, lowering);
    case ir::Family::Scan: return lower_scan(node, lowering);
    case ir::Family::Select: return lower_select(node, lowering);
    case ir::Family::Merge: return lower_merge(node, lowering);
    case ir::Family::Recurrence: return lower_recurrence(node, lowering);
    case ir::Family::CausalConv: return lower_causal_conv(node, lowering);
    case ir::Family::Convolution:
    case ir::Family::FilterGradient: return lower_convolution(node, lowering);
    case ir::Family::QueryGradient:
    case ir::Family::KeyGradient: return lower_attention_gradient(node, lowering);
    case ir::Family::Attention:
      if (runs_as_decode(node, lowering.target)) return lower_attention_decode(node, lowering);
      return runs_as_tiles(node, lowering.target) ? lower_attention_tiled(node, lowering)
                                                  : lower_attention(node, lowering);
    case ir::Family::Matmul:
      return runs_as_matvec(node, lowering.graph, lowering.target) ? lower_matvec(node, lowering)
                                                                   : lower_matmul(node, lowering);
  }
}

}  // namespace

void lower(const ir::Node& node, Lowering& lowering) {
  size_t first = lowering.dispatches.size();
  lower_by_family(node, lowering);
  // A matmul may follow a small dispatch that prepares its rows.
  if (!lowering.prepared.empty() && lowering.prepared.back().dispatch == first) ++first;
  estimate_work(node, lowering.graph, std::span(lowering.dispatches).subspan(first));
}

void lower_sum_of_splits(ir::Store store, const ir::Expr& partial, Lowering& lowering, bool in_quads) {
  const int64_t outputs = store.place->count();
  ir::Expr total;
  for (int64_t start = 0; start < partial->count(); start += outputs) {
    const ir::Expr part = reindex(partial, {ir::Layout::contiguous(outputs, start)});
    total = total ? total + part : part;
  }
  store.value =
      rewrite(store.value, [&](const ir::Expr& term) { return term->kind == ir::Term::Kind::Result ? total : term; });
  lower_map(ir::map(std::move(store)), lowering, in_quads);
}

bool holds_quads(const ir::Store& store) {
  return is_float(store.place->dtype) && is_packed(*store.place, 4) && (!store.guard || is_uniform(store.guard, 4));
}

bool stores_quads(const ir::Node& matmul) {
  return matmul.dims[ir::matmul::kColumns] % 4 == 0 && holds_quads(matmul.stores[0]);
}

bool writes_whole_words(const ir::Node& node, const ir::Graph& graph, const Target& target) {
  switch (node.family) {
    case ir::Family::Map: return maps_into_quads(node);
    case ir::Family::Matmul: return !runs_as_matvec(node, graph, target) && stores_quads(node);
    case ir::Family::Convolution: return convolves_into_quads(node);
    case ir::Family::QueryGradient:
    case ir::Family::KeyGradient: return std::ranges::all_of(node.stores, holds_quads);
    case ir::Family::Attention: return runs_as_tiles(node, target) && holds_quads(node.stores[ir::attention::kOutput]);
    default: return false;
  }
}

bool may_use_matrices(const ir::Node& node, const ir::Expr& operand, const Target& target) {
  const std::optional<MatrixShape>& shape = target.capabilities.matrices;
  return shape && target.profile.threads_cooperate &&
         (shape->f32_operands || node.may_round || size_of(operand->dtype) == 2);
}

const ir::BlockFormat* block_format_of(const ir::Expr& operand, const ir::Graph& graph) {
  return operand->is_load() ? graph.buffers[operand->buffer].format : nullptr;
}

// Quantised weights are not rounded to their dtype on their way into a matmul.
bool fits_f16(const ir::Expr& operand, const ir::Graph& graph) {
  return operand->dtype == ir::DType::F16 && block_format_of(operand, graph) == nullptr;
}

const ir::Term* main_load(const ir::Expr& expr) {
  const auto span = [](const ir::Term& load) { return load.end_byte() - load.first_byte(); };
  const ir::Term* found = nullptr;
  visit_domain(expr, [&](const ir::Term& term) {
    if (term.is_load() && (found == nullptr || span(term) > span(*found))) found = &term;
  });
  return found;
}

bool runs_along_inner(const ir::Expr& expr, int64_t inner) {
  const ir::Term* load = main_load(expr);
  if (load == nullptr || load->count() == inner) return true;
  const int64_t origin = position_of(0, load->index);
  const int64_t outer_step = position_of(inner, load->index) - origin;
  return outer_step == 0 || position_of(1, load->index) - origin <= outer_step;
}

bool is_quantized_in_runs(const ir::Expr& operand, int64_t length, const ir::Graph& graph) {
  return block_format_of(operand, graph) != nullptr && is_packed(*operand, length);
}

int packet_length(const ir::Expr& operand, int64_t length, const ir::Graph& graph) {
  const ir::Term* load = main_load(operand);
  const bool narrow = load != nullptr && size_of(load->dtype) == 2 && !graph.buffers[load->buffer].wide;
  if (narrow && length % 8 == 0) return 8;
  return length % 4 == 0 ? 4 : 1;
}

}  // namespace torchwick::kernels
