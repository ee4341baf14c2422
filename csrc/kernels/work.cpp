#include "kernels/work.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/attention/attention_splits.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {
namespace {

// GPUs do about so many operations in the time that they move a byte.
constexpr int64_t kWorkOfAByte = 16;
constexpr int64_t kWorkOfACheapOp = 4;
constexpr int64_t kWorkOfACostlyOp = 64;
constexpr int64_t kMatrixSpeedup = 4;

int64_t bytes_moved(const ir::Node& node) {
  int64_t bytes = 0;
  const auto add = [&](const ir::Term& term) { bytes += term.is_load() ? term.count() * size_of(term.dtype) : 0; };
  node.for_each_term(add);
  for (const ir::Store& store : node.stores) {
    if (store.place) add(*store.place);
  }
  return bytes;
}

int64_t pointwise_work(const ir::Expr& expr, int64_t elements) {
  int64_t each = 0;
  visit(expr, [&](const ir::Term& term) {
    if (term.kind == ir::Term::Kind::Apply) each += info(term.op).cheap ? kWorkOfACheapOp : kWorkOfACostlyOp;
  });
  return each * elements;
}

int64_t product_of(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t arithmetic(const ir::Node& node) {
  const auto& dims = node.dims;
  int64_t work = 0;
  switch (node.family) {
    case ir::Family::Map:
      for (const ir::Store& store : node.stores) work += pointwise_work(store.value, store.place->count());
      return work;
    case ir::Family::Matmul:
      for (const ir::Store& store : node.stores) work += store.place->count() * std::ssize(weights_of(store));
      return 2 * work * dims[ir::matmul::kDepth];
    case ir::Family::Attention:
    case ir::Family::QueryGradient:
    case ir::Family::KeyGradient: {
      using namespace ir::attention;
      // A gradient has up to twice the matmuls.
      return (node.family == ir::Family::Attention ? 2 : 4) * dims[kBatch] * dims[kHeads] * dims[kGroup] *
             dims[kQueries] * dims[kKeys] * (dims[kDepth] + dims[kValueDepth]);
    }
    // A recurrence has three multiply-adds and a product for each element of its state, and waits on each step.
    case ir::Family::Recurrence: return 16 * product_of(dims);
    case ir::Family::CausalConv: return 2 * product_of(std::span(dims).first(ir::causal_conv::kPastSteps));
    case ir::Family::Convolution:
    case ir::Family::FilterGradient:
      return 2 * product_of(std::span(dims).first(ir::convolution::kSources)) *
             product_of(std::span(dims).subspan(ir::convolution::kPlaces));
    // It reads each key six times.
    case ir::Family::Select: return 6 * pointwise_work(node.inputs[0], product_of(dims));
    case ir::Family::Reduce:
    case ir::Family::Scan:
    case ir::Family::Merge: return pointwise_work(node.inputs[0], product_of(dims));
  }
  return work;
}

// As in a cache, of which only the data says how much is in use.
bool has_spare_keys(const ir::Node& node) {
  using namespace ir::attention;
  return node.family == ir::Family::Attention && !node.inputs[kMask] && node.inputs[kEndKey] &&
         contains(node.inputs[kEndKey], &ir::Term::is_load);
}

// Pages that are longer than the cache is as yet leave room for it to grow.
void follow_cache(const ir::Node& attention, const ir::Graph& graph, plan::Dispatch& dispatch) {
  const ir::Term& keys = *attention.inputs[ir::attention::kKey];
  const ir::Buffer& cache = graph.buffers[keys.buffer];
  const int64_t planned = cache.format ? cache.format->bytes_for(keys.count()) : keys.count() * size_of(keys.dtype);
  if (cache.bytes >= planned) return;
  dispatch.cache = {.binding = plan::binding_of(dispatch, keys.buffer), .bytes = cache.bytes};
  dispatch.work = plan::scaled(dispatch.work, cache.bytes, planned);
}

}  // namespace

// The first dispatch does nearly all. Those after it join its parts, or do the rare tiles that it skipped.
void estimate_work(const ir::Node& node, const ir::Graph& graph, std::span<plan::Dispatch> dispatches) {
  plan::Dispatch& first = dispatches.front();
  // A merge searches the other run for each key.
  const int64_t passes = std::max<int64_t>(std::bit_width(static_cast<uint64_t>(node.run_length)), 1);
  first.work = arithmetic(node) / (first.shader->uses_tensor_cores ? kMatrixSpeedup : 1) +
               passes * kWorkOfAByte * bytes_moved(node);
  first.may_do_far_less = has_spare_keys(node);
  if (node.family == ir::Family::Attention && has_one_page(node)) follow_cache(node, graph, first);
}

}  // namespace torchwick::kernels
