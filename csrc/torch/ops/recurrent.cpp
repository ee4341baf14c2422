#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "torch/ops/pointwise.h"

// The pointwise part of a step of LSTM and GRU. Tensors are (batch, gates * width).
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;

// A cell is one dispatch.
struct AsNodes {
  using Value = Expr;

  Expr read(const Tensor& tensor) const { return widened(call.read(tensor, shape)); }
  void write(const Tensor& tensor, const std::vector<Expr>& gates) const {
    if (tensor.numel() > 0) call.write(tensor, ir::concat(gates, Dims(gates.size(), shape[1]), shape[0]));
  }
  static Expr sigmoid(const Expr& x) { return unary(ir::Op::Sigmoid, x); }
  static Expr tanh(const Expr& x) { return unary(ir::Op::Tanh, x); }
  static Expr rest(const Expr& x) { return real(1) - x; }

  Call& call;
  at::IntArrayRef shape;
};

// The CPU has no such cells to fall back to. So for float64, each op of a cell falls back by itself.
struct AsOps {
  using Value = Tensor;

  static Tensor read(const Tensor& tensor) { return tensor; }
  static void write(const Tensor& tensor, const std::vector<Tensor>& gates) { tensor.copy_(at::cat(gates, 1)); }
  static Tensor sigmoid(const Tensor& x) { return x.sigmoid(); }
  static Tensor tanh(const Tensor& x) { return x.tanh(); }
  static Tensor rest(const Tensor& x) { return 1 - x; }
};

// `state` has the shape of one gate.
template <class Cell>
void run_cell(Call& call, const Tensor& state, const Cell& cell) {
  TORCH_CHECK(state.dim() == 2, "a recurrent cell expects a state of two dimensions, but got shape ", state.sizes());
  find_dtype(state.scalar_type()) ? cell(AsNodes{call, state.sizes()}) : cell(AsOps());
}

template <size_t kCount, class How>
auto gates_of(const How& how, const Tensor& state, const Tensor& all, const OptionalTensor& bias = {}) {
  const int64_t width = state.size(1);
  TORCH_CHECK(all.size(-1) == width * int64_t{kCount} && (!is_given(bias) || bias->numel() == all.size(-1)),
              "expected ", kCount, " gates of width ", width, ", but got shape ", all.sizes());
  std::array<typename How::Value, kCount> gates;
  for (int64_t start = 0; auto& gate : gates) {
    gate = how.read(all.narrow(1, start, width));
    if (is_given(bias)) gate = gate + how.read(bias->narrow(0, start, width));
    start += width;
  }
  return gates;
}

const Tensor& set_gates(Call& call, size_t output, const Tensor& state, int64_t count) {
  return call.set_output(output, {state.size(0), count * state.size(1)}, {}, state.options());
}

void sum_over_batch(Call& call, size_t gates, size_t output) {
  call.run();
  call.deliver(call.output(gates).sum(0), output);
}

// The last output of each cell is what its backward pass needs.
void lstm_cell(Call& call, const Tensor& from_input, const Tensor& from_hidden, const Tensor& cell,
               const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  run_cell(call, cell, [&](const auto& how) {
    const auto x = gates_of<4>(how, cell, from_input, input_bias);
    const auto h = gates_of<4>(how, cell, from_hidden, hidden_bias);
    const auto input = how.sigmoid(x[0] + h[0]);
    const auto forget = how.sigmoid(x[1] + h[1]);
    const auto candidate = how.tanh(x[2] + h[2]);
    const auto output = how.sigmoid(x[3] + h[3]);
    const auto next = forget * how.read(cell) + input * candidate;
    how.write(set_gates(call, 0, cell, 1), {output * how.tanh(next)});
    how.write(set_gates(call, 1, cell, 1), {next});
    how.write(set_gates(call, 2, cell, 4), {input, forget, candidate, output});
  });
}

void lstm_cell_backward(Call& call, const OptionalTensor& of_hidden, const OptionalTensor& of_next, const Tensor& cell,
                        const Tensor& next, const Tensor& saved, bool has_bias) {
  if (!is_given(of_hidden) && !is_given(of_next)) return;
  run_cell(call, cell, [&](const auto& how) {
    const auto given = [&](const OptionalTensor& each) {
      return how.read(is_given(each) ? each.value() : cell.new_zeros({}));
    };
    const auto [input, forget, candidate, output] = gates_of<4>(how, cell, saved);
    const auto squashed = how.tanh(how.read(next));
    const auto h = given(of_hidden);
    const auto g = h * output * how.rest(squashed * squashed) + given(of_next);
    how.write(set_gates(call, 0, cell, 4),
              {g * candidate * input * how.rest(input), g * how.read(cell) * forget * how.rest(forget),
               g * input * how.rest(candidate * candidate), h * squashed * output * how.rest(output)});
    how.write(set_gates(call, 1, cell, 1), {g * forget});
  });
  if (has_bias) sum_over_batch(call, 0, 2);
}

void gru_cell(Call& call, const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
              const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  run_cell(call, hidden, [&](const auto& how) {
    const auto x = gates_of<3>(how, hidden, from_input, input_bias);
    const auto h = gates_of<3>(how, hidden, from_hidden, hidden_bias);
    const auto reset = how.sigmoid(x[0] + h[0]);
    const auto update = how.sigmoid(x[1] + h[1]);
    const auto candidate = how.tanh(x[2] + reset * h[2]);
    const auto last = how.read(hidden);
    how.write(set_gates(call, 0, hidden, 1), {candidate + update * (last - candidate)});
    how.write(set_gates(call, 1, hidden, 5), {reset, update, candidate, last, h[2]});
  });
}

void gru_cell_backward(Call& call, const Tensor& gradient, const Tensor& saved, bool has_bias) {
  run_cell(call, gradient, [&](const auto& how) {
    const auto [reset, update, candidate, last, from_hidden] = gates_of<5>(how, gradient, saved);
    const auto g = how.read(gradient);
    const auto of_candidate = g * how.rest(update) * how.rest(candidate * candidate);
    const auto of_reset = of_candidate * from_hidden * reset * how.rest(reset);
    const auto of_update = g * (last - candidate) * update * how.rest(update);
    how.write(set_gates(call, 0, gradient, 3), {of_reset, of_update, of_candidate});
    how.write(set_gates(call, 1, gradient, 3), {of_reset, of_update, of_candidate * reset});
    how.write(set_gates(call, 2, gradient, 1), {g * update});
  });
  if (!has_bias) return;
  sum_over_batch(call, 0, 3);
  sum_over_batch(call, 1, 4);
}

}  // namespace

void define_recurrent_ops(Registry& ops) {
  ops.define("_thnn_fused_lstm_cell", &lstm_cell);
  ops.define("_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
  ops.define("_thnn_fused_gru_cell", &gru_cell);
  ops.define("_thnn_fused_gru_cell_backward", &gru_cell_backward);
}

}  // namespace torchwick::backend
