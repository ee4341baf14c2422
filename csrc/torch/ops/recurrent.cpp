#include <ATen/TensorOperators.h>

#include "torch/dispatch/registry.h"

// PyTorch expects these cells of every device but the CPU, so no fallback can stand in for them.
namespace torchwick::backend {
namespace {

using at::Tensor;

Tensor biased(const Tensor& gates, const OptionalTensor& bias) { return is_given(bias) ? gates + bias.value() : gates; }

// The last result of each is a workspace for a fused backward pass.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& cell,
                                             const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> gates = (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, -1);
  const Tensor next = gates.at(1).sigmoid() * cell + gates.at(0).sigmoid() * gates.at(2).tanh();
  return {gates.at(3).sigmoid() * next.tanh(), next, cell.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
                                    const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> x = biased(from_input, input_bias).chunk(3, -1);
  const std::vector<Tensor> h = biased(from_hidden, hidden_bias).chunk(3, -1);
  const Tensor candidate = (x.at(2) + (x.at(0) + h.at(0)).sigmoid() * h.at(2)).tanh();
  return {candidate + (x.at(1) + h.at(1)).sigmoid() * (hidden - candidate), hidden.new_empty({0})};
}

}  // namespace

void define_recurrent_ops(Registry& ops) {
  // Above autograd too, which then differentiates their parts.
  auto* autograd =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradPrivateUse1, __FILE__, __LINE__);
  for (torch::Library* library : {&ops.library(), autograd}) {
    library->impl("_thnn_fused_lstm_cell", &lstm_cell);
    library->impl("_thnn_fused_gru_cell", &gru_cell);
  }
}

}  // namespace torchwick::backend
