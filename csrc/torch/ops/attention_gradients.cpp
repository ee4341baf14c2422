#include "torch/ops/attention_gradients.h"

#include <ATen/ExpandUtils.h>

#include <cmath>

#include "torch/ops/gradient_scaling.h"
#include "torch/ops/matmul.h"
#include "torch/ops/pointwise.h"

// Without tensor cores: five matmuls for each chunk of queries, with all pointwise work in their epilogues. The weights
// come from the saved log-sum-exp, and the heads that share keys are rows of one matmul.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;
using ir::Op;

// So that memory is linear in the length.
constexpr int64_t kQueriesAtOnce = 256;

// What all chunks share.
struct Backward {
  // The gradient, divided by `unit` so that it lies within the range of tensor cores.
  Tensor gradient;
  Tensor unit;
  // For each query: the product of its output with that gradient.
  Tensor balance;
  Tensor to_query;
  // In f32, and in units.
  Tensor to_key;
  Tensor to_value;
};

Tensor laid_out_like(const Tensor& input) {
  return new_tensor(input.sizes(), at::infer_dense_strides(input.sizes(), input.strides()), input.scalar_type(),
                    input.device());
}

Backward start_backward(const Attended& forward, const Tensor& gradient, const Tensor& to_query) {
  const auto floats = [&](at::IntArrayRef sizes) { return new_tensor(sizes, {}, at::kFloat, gradient.device()); };
  Backward backward{.gradient = new_tensor(gradient.sizes(), {}, forward.query.scalar_type(), gradient.device()),
                    .unit = floats({}),
                    .balance = floats(forward.log_sum_exp.sizes()),
                    .to_query = to_query,
                    .to_key = floats(forward.key.sizes()),
                    .to_value = floats(forward.value.sizes())};
  Recorder recorder;
  const Expr given = widened(recorder.read(gradient));
  // f16 has that range already, and its products could leave it.
  recorder.write(backward.unit, forward.query.scalar_type() == at::kHalf
                                    ? real(1)
                                    : units_of(recorder, given, 1, gradient.numel(), 1));
  recorder.write(backward.gradient, given / recorder.read(backward.unit, gradient.sizes()));
  const Expr products = widened(recorder.read(backward.gradient)) * widened(recorder.read(forward.out));
  recorder.write(backward.balance, recorder.reduce(Op::Add, products, backward.balance.numel(), gradient.size(3)));
  for (const Tensor& sum : {backward.to_key, backward.to_value}) recorder.write(sum, real(0));
  recorder.run();
  return backward;
}

void add_chunk(const Attended& forward, const Backward& backward, int64_t first) {
  Recorder recorder;
  const int64_t count = std::min(kQueriesAtOnce, forward.query.size(2) - first);
  const int64_t keys = forward.is_causal ? std::min(first + count, forward.key.size(2)) : forward.key.size(2);
  const int64_t batch = forward.key.size(0) * forward.key.size(1);
  const int64_t rows = forward.query.size(1) / forward.key.size(1) * count;
  const std::array shape = {forward.query.size(0), forward.query.size(1), count, keys};
  const ir::DType dtype = dtype_of(forward.query);

  const auto asking = [&](const Tensor& tensor) { return recorder.read(tensor.narrow(2, first, count)); };
  const auto seen = [&](const Tensor& tensor) { return recorder.read(tensor.narrow(2, 0, keys)); };
  const auto for_each_key = [&](const Expr& of_query) {
    return reindex(of_query, {ir::repeating(batch * rows, keys, 1)});
  };
  const auto turned = [&](const Expr& matrices, int64_t height, int64_t width) {
    return transposed(matrices, batch, height, width);
  };
  const Expr product = matmul_product();
  const int64_t depth = forward.key.size(3);
  const int64_t value_depth = forward.value.size(3);

  Expr score = product * real(forward.scale);
  if (forward.mask.defined()) {
    const Tensor whole = forward.mask.expand({shape[0], shape[1], forward.query.size(2), forward.key.size(2)});
    score = score + widened(asking(whole.narrow(3, 0, keys)));
  }
  Expr is_hidden = equal(score, real(-INFINITY));
  if (forward.is_causal) is_hidden = is_hidden | less(coordinate(shape, 2) + ir::int32(first), coordinate(shape, 3));
  const Expr weights = recorder.temporary(dtype, batch * rows * keys);
  const Expr log_sum_exp = for_each_key(widened(asking(forward.log_sum_exp)));
  Expr weight = unary(Op::Exp, score - log_sum_exp);
  if (forward.mask.defined()) weight = where(less(log_sum_exp, real(kSwallowingMask)), real(1), weight);
  add_matmul(recorder, asking(forward.query), seen(forward.key), {batch, rows, keys, depth}, weights,
             where(is_hidden, real(0), weight));
  if (forward.mask.defined()) {
    const Expr total = recorder.reduce(Op::Add, weights, batch * rows, keys);
    recorder.store(weights, widened(weights) / for_each_key(where(equal(total, real(0)), real(1), total)));
  }
  const Expr to_scores = recorder.temporary(dtype, batch * rows * keys);
  add_matmul(recorder, asking(backward.gradient), seen(forward.value), {batch, rows, keys, value_depth}, to_scores,
             widened(weights) * (product - for_each_key(asking(backward.balance))));

  const Expr to_query = asking(backward.to_query);
  add_matmul(recorder, to_scores, turned(seen(forward.key), keys, depth), {batch, rows, depth, keys}, to_query,
             product * real(forward.scale) * recorder.read(backward.unit, {batch * rows * depth}));
  const Expr to_key = seen(backward.to_key);
  add_matmul(recorder, turned(to_scores, rows, keys), turned(asking(forward.query), rows, depth),
             {batch, keys, depth, rows}, to_key, to_key + product * real(forward.scale));
  const Expr to_value = seen(backward.to_value);
  add_matmul(recorder, turned(weights, rows, keys), turned(asking(backward.gradient), rows, value_depth),
             {batch, keys, value_depth, rows}, to_value, to_value + product);
  recorder.run();
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> attention_gradients(const Attended& forward, const Tensor& gradient) {
  const Tensor to_query = laid_out_like(forward.query);
  const Tensor to_key = laid_out_like(forward.key);
  const Tensor to_value = laid_out_like(forward.value);
  if (gradient.numel() == 0 || to_key.numel() == 0) return {to_query.zero_(), to_key.zero_(), to_value.zero_()};
  if (has_fused_gradients(forward)) {
    write_fused_gradients(forward, gradient, to_query, to_key, to_value);
    return {to_query, to_key, to_value};
  }

  const Backward backward = start_backward(forward, gradient, to_query);
  for (int64_t first = 0; first < forward.query.size(2); first += kQueriesAtOnce) add_chunk(forward, backward, first);
  Recorder recorder;
  recorder.write(to_key, recorder.read(backward.to_key) * recorder.read(backward.unit, to_key.sizes()));
  recorder.write(to_value, recorder.read(backward.to_value) * recorder.read(backward.unit, to_value.sizes()));
  recorder.run();
  return {to_query, to_key, to_value};
}

}  // namespace torchwick::backend
