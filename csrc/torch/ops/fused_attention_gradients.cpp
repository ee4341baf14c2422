#include <ATen/ExpandUtils.h>

#include <cmath>

#include "engine/engine.h"
#include "torch/ops/attention_gradients.h"
#include "torch/ops/gradient_scaling.h"
#include "torch/ops/pointwise.h"

// Two kernels on tensor cores, one for the queries and one for the keys and values, since WebGPU has no atomic floats.
// Their operands are first scaled to the top of f16's range, so that they need neither checks nor conversions.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;
using ir::Op;

// Each of `values` stands for so many in a row.
Expr each_repeated(const Expr& values, int64_t count, int64_t times) {
  return reindex(values, {ir::repeating(count, times, 1)});
}

// With one unit for each head of keys.
ScaledRows scaled_by_head(Recorder& recorder, const Tensor& tensor, int64_t heads) {
  const Expr values = widened(recorder.read(tensor));
  const int64_t rows = tensor.numel() / tensor.size(3);
  const Expr units =
      units_of(recorder, units_of(recorder, values, rows, tensor.size(3), 1), heads, rows / heads, kLargestScaled);
  const Expr scaled = values / each_repeated(units, heads, tensor.numel() / heads);
  return {recorder.stored(cast(scaled, ir::DType::F16), tensor.numel()), units};
}

// For each query or key: the range of the others that it meets, and how many of those are not masked.
struct Reach {
  Expr first;
  Expr end;
  Expr count = {};
};

// `mask` is (batch, heads, own, others), and the result has the shape `owners`. Rows that are shared are scanned once.
Reach scan_mask(Recorder& recorder, Tensor mask, at::IntArrayRef owners) {
  for (int64_t dim = 0; dim < 3; ++dim) {
    if (mask.stride(dim) == 0) mask = mask.narrow(dim, 0, 1);
  }
  const int64_t others = mask.size(3);
  const Expr hidden = equal(widened(recorder.read(mask)), real(-INFINITY));
  const Expr other = coordinate(mask.sizes(), 3);
  const std::array strides = {mask.size(0) > 1 ? mask.size(1) * mask.size(2) : 0, mask.size(1) > 1 ? mask.size(2) : 0,
                              int64_t{mask.size(2) > 1 ? 1 : 0}};
  const auto fold = [&](Op combine, int64_t if_hidden, const Expr& if_seen) {
    const Expr folded =
        recorder.reduce(combine, where(hidden, ir::int32(if_hidden), if_seen), mask.numel() / others, others);
    return reindex(folded, {ir::Layout::strided(owners, strides)});
  };
  return {fold(Op::Minimum, others, other), fold(Op::Maximum, 0, other + ir::int32(1)), fold(Op::Add, 0, ir::int32(1))};
}

Tensor whole_mask(const Attended& forward) {
  return forward.mask.expand(
      {forward.query.size(0), forward.query.size(1), forward.query.size(2), forward.key.size(2)});
}

Reach reach_of_queries(Recorder& recorder, const Attended& forward) {
  const at::IntArrayRef owners = forward.log_sum_exp.sizes();
  if (forward.mask.defined()) return scan_mask(recorder, whole_mask(forward), owners);
  const Expr keys = ir::int32(forward.key.size(2));
  return {ir::int32(0), forward.is_causal ? minimum(coordinate(owners, 2) + ir::int32(1), keys) : keys};
}

Reach reach_of_keys(Recorder& recorder, const Attended& forward) {
  const at::IntArrayRef owners = forward.key.sizes().slice(0, 3);
  const Tensor mask = forward.mask.defined() ? whole_mask(forward) : Tensor();
  // Otherwise the heads of a group may differ.
  if (mask.defined() && (mask.stride(1) == 0 || mask.size(1) == owners[1]))
    return scan_mask(recorder, mask.mT(), owners);
  return {forward.is_causal ? coordinate(owners, 2) : ir::int32(0), ir::int32(forward.query.size(2))};
}

}  // namespace

bool has_fused_gradients(const Attended& forward) {
  using namespace ir::attention;
  const engine::Engine& engine = engine::Engine::of_device(forward.query.device().index());
  const Capabilities& capabilities = engine.capabilities();
  if (!capabilities.matrices || capabilities.matrices->f32_operands ||
      !kernels::profile_named(engine.profile()).threads_cooperate ||
      capabilities.max_storage_buffers < kGradientBindings) {
    return false;
  }
  const auto suits = [&](const Tensor& heads) {
    return heads.element_size() == 2 && heads.size(3) % 8 == 0 &&
           heads.size(3) * kGradientBytesOfADepth <= capabilities.max_workgroup_bytes &&
           heads.size(0) == forward.query.size(0) && heads.size(1) == forward.key.size(1);
  };
  // The kernels take all of a group's queries and of its mask at once.
  const int64_t group = forward.query.size(1) / forward.key.size(1);
  const int64_t width = std::max(forward.key.size(3), forward.value.size(3));
  const auto fits = [&](int64_t bytes) { return bytes < capabilities.max_binding_bytes / 2; };
  return suits(forward.key) && suits(forward.value) && fits(2 * group * forward.query.size(2) * width) &&
         (!forward.mask.defined() ||
          (!forward.is_causal && fits(static_cast<int64_t>(forward.mask.storage().nbytes()))));
}

void write_fused_gradients(const Attended& forward, const Tensor& gradient, const Tensor& to_query,
                           const Tensor& to_key, const Tensor& to_value) {
  using namespace ir::attention;
  const int64_t heads = forward.key.size(0) * forward.key.size(1);
  const int64_t rows = forward.log_sum_exp.numel();
  const int64_t value_depth = forward.value.size(3);
  const auto for_rows = [&](const Expr& of_heads) { return each_repeated(of_heads, heads, rows / heads); };

  Recorder recorder;
  const ScaledRows query = scaled_by_head(recorder, forward.query, heads);
  const ScaledRows key = scaled_by_head(recorder, forward.key, heads);
  const ScaledRows value = scaled_by_head(recorder, forward.value, heads);
  // Tokens differ far more in their gradients, so each has its own unit.
  const ScaledRows given = scaled_to_f16(recorder, recorder.read(gradient), 1, rows, value_depth);
  const Expr largest_unit = recorder.reduce(Op::Maximum, given.units, heads, rows / heads);

  // This leaves the product of a gradient and a value within 1, and so a slope within the range of f16.
  const double gain = 1 / (4 * kLargestScaled * kLargestScaled * static_cast<double>(value_depth));
  const Expr with_output =
      recorder.reduce(Op::Add, widened(given.halves) * widened(recorder.read(forward.out)), rows, value_depth);
  const Expr shift = widened(recorder.read(forward.log_sum_exp));
  const Reach of_queries = reach_of_queries(recorder, forward);
  Expr boost = real(kLargestScaled);
  if (of_queries.count) {
    boost = where(less(shift, real(kSwallowingMask)), boost / cast(of_queries.count, ir::DType::F32), boost);
  }

  ir::Node node{.dims = {forward.key.size(0), forward.key.size(1), forward.query.size(1) / forward.key.size(1),
                         forward.query.size(2), forward.key.size(2), forward.key.size(3), value_depth},
                .inputs = {query.halves, key.halves, value.halves},
                .scale = static_cast<float>(gain)};
  node.inputs.resize(kGradientInputCount);
  if (forward.mask.defined()) node.inputs[kMask] = widened(recorder.read(whole_mask(forward)));
  node.inputs[kGradient] = given.halves;
  node.inputs[kScale] = for_rows(recorder.stored(query.units * key.units * real(forward.scale), heads));
  node.inputs[kShift] = shift;
  node.inputs[kBalance] = recorder.stored(with_output / for_rows(value.units) * real(gain), rows);

  const auto add = [&](ir::Family family, const Reach& reach, const Expr& own_boost, std::vector<ir::Store> stores) {
    node.family = family;
    node.inputs[kFirstOther] = reach.first;
    node.inputs[kEndOther] = reach.end;
    node.inputs[kBoost] = recorder.stored(own_boost, rows);
    node.stores = std::move(stores);
    recorder.add(node);
  };
  // A gradient's unit comes last, as its product with the others could underflow.
  const auto store = [&](const Tensor& tensor, const Expr& of_heads, const Expr& units, int64_t unit_count) {
    const Expr sum = ir::result(0, ir::DType::F32) * each_repeated(of_heads, heads, tensor.numel() / heads);
    const Expr total = sum * each_repeated(units, unit_count, tensor.numel() / unit_count);
    return ir::Store{recorder.read(tensor), cast(total, dtype_of(tensor))};
  };
  const auto unit_of_slopes = [&](const Expr& weighed) {
    return recorder.stored(weighed * value.units * real(forward.scale / gain / kLargestScaled), heads);
  };
  add(ir::Family::QueryGradient, of_queries, boost, {store(to_query, unit_of_slopes(key.units), given.units, rows)});
  add(ir::Family::KeyGradient, reach_of_keys(recorder, forward), boost * (given.units / for_rows(largest_unit)),
      {store(to_key, unit_of_slopes(query.units), largest_unit, heads),
       store(to_value, real(1 / kLargestScaled), largest_unit, heads)});
  recorder.run();
}

}  // namespace torchwick::backend
