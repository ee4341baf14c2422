#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>
#include <limits>

#include "torch/dispatch/registry.h"
#include "torch/errors.h"
#include "torch/ops/attention_gradients.h"
#include "torch/ops/decoding.h"

namespace torchwick::backend {
namespace {

using namespace ir::attention;
using at::Tensor;

double scale_or_default(std::optional<double> scale, const Tensor& query) {
  return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
}

// Sizes may be symbolic here, and each comparison then becomes a guard of the compiled graph.
bool kernel_takes(const Tensor& query, const Tensor& key, const Tensor& value, int64_t depth_unit = 4) {
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return false;
  const std::optional<ir::DType> dtype = find_dtype(query.scalar_type());
  const auto fits = [&](const c10::SymInt& depth) { return depth % depth_unit == 0 && depth <= kMaxDepth; };
  return dtype && is_float(*dtype) && query.sym_numel() > 0 && key.sym_numel() > 0 && value.sym_numel() > 0 &&
         fits(query.sym_size(3)) && fits(value.sym_size(3)) && query.sym_size(3) == key.sym_size(3) &&
         query.sym_size(0) == key.sym_size(0) && key.sym_size(0) == value.sym_size(0) &&
         key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
         query.sym_size(1) % key.sym_size(1) == 0;
}

int64_t choose_backend(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                       double dropout, bool /*causal*/, std::optional<double> /*scale*/, bool grouped) {
  const bool fused = dropout == 0 && !(is_given(mask) && mask->requires_grad()) && kernel_takes(query, key, value, 1) &&
                     (grouped || query.sym_size(1) == key.sym_size(1));
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// In the query's layout, so that merging the heads afterwards is a view.
Tensor new_output(const Tensor& query, const Tensor& value) {
  const at::DimVector shape = {query.size(0), query.size(1), query.size(2), value.size(-1)};
  return new_tensor(shape, at::infer_dense_strides(shape, query.strides()), query.scalar_type(), query.device());
}

// With no mask and no bounds on the keys yet.
ir::Node attention_node(Recorder& recorder, const Tensor& query, const Tensor& key, const Tensor& value,
                        const Tensor& out, std::optional<double> scale) {
  if (!kernel_takes(query, key, value)) {
    throw NotRecordable(c10::str("the attention kernel takes float heads whose size is a multiple of 4, up to ",
                                 kMaxDepth, ", and not ", query.scalar_type(), " queries, keys and values of shapes ",
                                 query.sizes(), ", ", key.sizes(), " and ", value.sizes()));
  }
  ir::Node node{.family = ir::Family::Attention,
                .dims = {query.size(0), key.size(1), query.size(1) / key.size(1), query.size(2), key.size(2),
                         query.size(3), value.size(3)},
                .inputs = {recorder.read(query), recorder.read(key), recorder.read(value)},
                .stores = {{recorder.read(out), cast(ir::result(0, ir::DType::F32), dtype_of(out))}},
                .scale = static_cast<float>(scale_or_default(scale, query))};
  node.inputs.resize(kInputCount);
  node.stores.resize(kOutputCount);
  return node;
}

// In f32, for the sizes that the kernel does not take.
std::tuple<Tensor, Tensor> attend_unfused(const Tensor& query, const Tensor& key, const Tensor& value, bool causal,
                                          const OptionalTensor& mask, double scale) {
  const auto for_each_query_head = [&](const Tensor& shared) {
    return shared.to(at::kFloat).unsqueeze(2).expand({-1, -1, query.size(1) / shared.size(1), -1, -1}).flatten(1, 2);
  };
  Tensor scores = query.to(at::kFloat).matmul(for_each_query_head(key).mT()) * scale;
  if (is_given(mask)) scores = scores + mask.value();
  if (causal) {
    const Tensor future = query.new_ones({query.size(2), key.size(2)}, at::kBool).triu(1);
    scores = scores.masked_fill(future, -std::numeric_limits<float>::infinity());
  }
  return {at::_safe_softmax(scores, -1).matmul(for_each_query_head(value)), scores.logsumexp(-1)};
}

std::tuple<Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value, double dropout,
                                  bool causal, const OptionalTensor& mask, std::optional<double> scale) {
  TORCH_CHECK(dropout == 0 && query.dim() == 4, "fused attention on webgpu takes 4-dimensional tensors and no dropout");
  TORCH_CHECK_NOT_IMPLEMENTED(find_dtype(query.scalar_type()), "attention on webgpu does not take ",
                              query.scalar_type());
  const Tensor out = new_output(query, value);
  const Tensor log_sum_exp = new_tensor(query.sizes().slice(0, 3), {}, at::kFloat, query.device());

  // On tensor cores, which serve many queries, a load brings eight elements.
  const int64_t unit = query.element_size() == 2 && query.size(2) > 32 ? 8 : 4;
  if (!kernel_takes(query, key, value, unit) && kernel_takes(query, key, value, 1)) {
    const auto padded = [&](const Tensor& heads) {
      return at::constant_pad_nd(heads, {0, round_up(heads.size(3), unit) - heads.size(3)});
    };
    const auto [wide, sums] =
        attend(padded(query), padded(key), padded(value), 0, causal, mask, scale_or_default(scale, query));
    return {out.copy_(wide.narrow(3, 0, value.size(3))), sums};
  }
  if (!kernel_takes(query, key, value)) {
    const auto [values, sums] = attend_unfused(query, key, value, causal, mask, scale_or_default(scale, query));
    return {out.copy_(values), log_sum_exp.copy_(sums)};
  }
  Recorder recorder;
  ir::Node node = attention_node(recorder, query, key, value, out, scale);
  node.stores[kLogSumExp] = {recorder.read(log_sum_exp), ir::result(0, ir::DType::F32)};
  if (is_given(mask)) {
    TORCH_CHECK(mask->is_floating_point(), "fused attention takes an additive mask, not ", mask->scalar_type());
    node.inputs[kMask] = recorder.read(mask.value(), {out.size(0), out.size(1), out.size(2), key.size(2)});
  }
  if (causal) node.inputs[kEndKey] = coordinate(log_sum_exp.sizes(), 2) + ir::int32(1);
  recorder.add(std::move(node));
  with_torch_errors([&] { recorder.run(); });
  return {out, log_sum_exp};
}

std::tuple<Tensor, Tensor, Tensor> attend_backward(const Tensor& gradient, const Tensor& query, const Tensor& key,
                                                   const Tensor& value, const Tensor& out, const Tensor& log_sum_exp,
                                                   double /*dropout*/, bool causal, const OptionalTensor& mask,
                                                   std::optional<double> scale) {
  return with_torch_errors([&] {
    return attention_gradients(
        {query, key, value, mask.value_or(Tensor()), causal, scale_or_default(scale, query), out, log_sum_exp},
        gradient);
  });
}

auto overrideable(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                  double dropout, bool causal, bool /*debug_mask*/, std::optional<double> scale) {
  const auto [out, log_sum_exp] = attend(query, key, value, dropout, causal, mask, scale);
  const Tensor no_seed = new_tensor({0}, {}, at::kLong, query.device());
  return std::tuple(out, log_sum_exp, Tensor(), Tensor(), query.sym_size(2), key.sym_size(2), no_seed, no_seed,
                    Tensor());
}

auto overrideable_backward(const Tensor& gradient, const Tensor& query, const Tensor& key, const Tensor& value,
                           const Tensor& mask, std::array<bool, 4> /*wanted*/, const Tensor& out,
                           const Tensor& log_sum_exp, const Tensor& /*query_starts*/, const Tensor& /*key_starts*/,
                           int64_t /*queries*/, int64_t /*keys*/, double dropout, bool causal, const Tensor& /*seed*/,
                           const Tensor& /*offset*/, std::optional<double> scale) {
  return std::tuple_cat(attend_backward(gradient, query, key, value, out, log_sum_exp, dropout, causal, mask, scale),
                        std::tuple(Tensor()));
}

void run_between(Recorder& recorder, ir::Node node, const Tensor& query, const Tensor& first, const Tensor& end,
                 const Scoring& scoring) {
  if (const std::optional<double> cap = scoring.soft_cap) {
    node.inputs[kScore] = real(*cap) * ir::apply(ir::Op::Tanh, {ir::result(0, ir::DType::F32) * real(1 / *cap)});
  }
  if (scoring.sinks) {
    node.inputs[kSink] = widened(recorder.read(scoring.sinks->unsqueeze(-1), query.sizes().slice(0, 3)));
  }
  if (scoring.bias) {
    node.inputs[kMask] = recorder.read(*scoring.bias, {query.size(0), query.size(1), query.size(2), node.dims[kKeys]});
  }
  node.inputs[kFirstKey] = cast(recorder.read(first, query.sizes().slice(0, 3)), ir::DType::I32);
  node.inputs[kEndKey] = cast(recorder.read(end, query.sizes().slice(0, 3)), ir::DType::I32);
  recorder.add(std::move(node));
  recorder.run();
}

}  // namespace

Tensor attend_between(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& first,
                      const Tensor& end, const Scoring& scoring) {
  Tensor out = new_output(query, value);
  Recorder recorder;
  run_between(recorder, attention_node(recorder, query, key, value, out, scoring.scale), query, first, end, scoring);
  return out;
}

Tensor attend_paged(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& pages,
                    int64_t page_length, const Tensor& first, const Tensor& end, const Scoring& scoring) {
  TORCH_CHECK(keys.dim() == 2 && keys.sizes() == values.sizes() && keys.is_contiguous() && values.is_contiguous() &&
                  pages.dim() == 3 && pages.scalar_type() == at::kInt,
              "paged attention takes two contiguous caches of one shape, and int32 slots");
  const auto one_key = [&](const Tensor& cache) { return cache[0].expand({pages.size(0), pages.size(1), 1, -1}); };
  Tensor out = new_output(query, values);
  Recorder recorder;
  ir::Node node = attention_node(recorder, query, one_key(keys), one_key(values), out, scoring.scale);

  const int64_t page = page_length * keys.size(1);
  const ir::Expr starts =
      reindex(recorder.read(pages), {ir::repeating(pages.numel(), page, 1)}) * ir::int32(keys.size(1));
  // A page may be longer than the cache is as yet.
  const auto paged = [&](const Tensor& cache) {
    const ir::Layout first_page({{pages.numel(), 0}, {page, 1}}, cache.storage_offset());
    return offset_by(ir::load(recorder.read(cache)->buffer, dtype_of(cache), first_page), starts, page,
                     std::max<int64_t>(cache.numel() - page, 0));
  };
  node.dims[kKeys] = pages.size(2) * page_length;
  node.inputs[kKey] = paged(keys);
  node.inputs[kValue] = paged(values);
  run_between(recorder, std::move(node), query, first, end, scoring);
  return out;
}

void define_attention_ops(Registry& ops) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_backend);
  torch::Library& library = ops.library();
  library.impl("_fused_sdp_choice", &choose_backend);
  library.impl("_scaled_dot_product_fused_attention_overrideable", &overrideable);
  library.impl("_scaled_dot_product_fused_attention_overrideable_backward", &overrideable_backward);
  // A graph that was traced on the CPU brings these.
  library.impl("_scaled_dot_product_flash_attention_for_cpu", &attend);
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", &attend_backward);
}

}  // namespace torchwick::backend
