#include <torch/library.h>

#include "torch/dispatch/registry.h"
#include "torch/errors.h"

// The two kernels of hybrid models' layers. csrc/ir/families.h says what they compute.
namespace torchwick::backend {
namespace {

void check_recurrence_shapes(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                             const at::Tensor& log_decay, const OptionalTensor& erasure, const OptionalTensor& state) {
  TORCH_CHECK(query.dim() == 4 && value.dim() == 4 && query.sizes() == key.sizes() && query.numel() > 0 &&
                  value.numel() > 0 && query.sizes().slice(0, 2) == value.sizes().slice(0, 2) &&
                  value.size(2) % query.size(2) == 0,
              "recur: expected queries, keys and values of shape (batch, steps, heads, depth), with a whole number of "
              "heads of values to each head of keys, but got ",
              query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  TORCH_CHECK(query.size(3) % 4 == 0 && query.size(3) <= ir::recurrence::kMaxDepth, "recur: keys have depth ",
              query.size(3), ", and it must be a multiple of 4, up to ", ir::recurrence::kMaxDepth);
  const at::IntArrayRef gates = value.sizes().slice(0, 3);
  const at::DimVector columns = {value.size(0), value.size(1), value.size(2), key.size(3)};
  TORCH_CHECK(log_decay.sizes() == gates || log_decay.sizes() == at::IntArrayRef(columns),
              "recur: expected the decay to have shape ", gates, " or ", at::IntArrayRef(columns));
  TORCH_CHECK(!is_given(erasure) || erasure->sizes() == gates, "recur: expected the erasure to have shape ", gates);
  const at::DimVector matrices = {value.size(0), value.size(2), value.size(3), key.size(3)};
  TORCH_CHECK(!is_given(state) || state->sizes() == at::IntArrayRef(matrices), "recur: expected a state of shape ",
              at::IntArrayRef(matrices), ", but got ", state->sizes());
}

// Returns the outputs and the final state, in f32.
std::tuple<at::Tensor, at::Tensor> recur(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                         const at::Tensor& log_decay, const OptionalTensor& erasure,
                                         const OptionalTensor& initial, double scale,
                                         std::optional<double> norm_epsilon) {
  namespace family = ir::recurrence;
  check_recurrence_shapes(query, key, value, log_decay, erasure, initial);
  const int64_t batch = value.size(0);
  const int64_t heads = value.size(2);
  const at::Tensor out = new_tensor(value.sizes(), {}, at::kFloat, value.device());
  at::Tensor state = initial.value_or(at::Tensor());

  with_torch_errors([&] {
    Recorder recorder;
    for (int64_t first = 0; first < value.size(1); first += family::kMaxSteps) {
      const int64_t steps = std::min(family::kMaxSteps, value.size(1) - first);
      const auto floats = [&](const at::Tensor& tensor) { return cast(recorder.read(tensor), ir::DType::F32); };
      const auto piece = [&](const at::Tensor& tensor) { return floats(tensor.narrow(1, first, steps)); };
      const auto for_each_head = [&](const at::Tensor& shared) {
        return piece(shared.unsqueeze(3).expand({-1, -1, -1, heads / shared.size(2), -1}));
      };
      const at::Tensor next = new_tensor({batch, heads, value.size(3), key.size(3)}, {}, at::kFloat, value.device());
      const ir::Expr result = ir::result(0, ir::DType::F32);
      ir::Node node{.family = ir::Family::Recurrence,
                    .dims = {batch, steps, heads, key.size(3), value.size(3)},
                    .inputs = {for_each_head(query), for_each_head(key), piece(value)},
                    .stores = {{recorder.read(out.narrow(1, first, steps)), result}, {recorder.read(next), result}},
                    .scale = static_cast<float>(scale)};
      node.inputs.resize(family::kInputCount);
      node.inputs[log_decay.dim() == 4 ? family::kColumnLogDecay : family::kLogDecay] = piece(log_decay);
      if (is_given(erasure)) node.inputs[family::kErasure] = piece(erasure.value());
      if (state.defined()) node.inputs[family::kState] = floats(state);
      if (norm_epsilon) node.inputs[family::kNormEpsilon] = real(*norm_epsilon);
      recorder.add(std::move(node));
      state = next;
    }
    recorder.run();
  });
  return {out, state};
}

// `past` and `new_past` may be undefined.
at::Tensor convolve_causally(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                             const at::Tensor& past, const at::Tensor& new_past) {
  namespace family = ir::causal_conv;
  TORCH_CHECK(input.dim() == 3 && weight.dim() == 2 && input.size(2) == weight.size(0) && input.is_floating_point(),
              "causal_conv: expected floats of shape (batch, steps, channels) and weights of shape (channels, taps), "
              "but got ",
              input.sizes(), " and ", weight.sizes());
  TORCH_CHECK(weight.size(1) > 0 && weight.size(1) <= family::kMaxTaps, "causal_conv: the weights have ",
              weight.size(1), " taps, and may have from 1 to ", family::kMaxTaps);
  at::Tensor out = new_tensor(input.sizes(), {}, input.scalar_type(), input.device());
  with_torch_errors([&] {
    Recorder recorder;
    const auto floats = [&](const at::Tensor& tensor) { return cast(recorder.read(tensor), ir::DType::F32); };
    const ir::Expr result = ir::result(0, ir::DType::F32);
    const ir::Expr sum = is_given(bias) ? result + widened(recorder.read(bias.value(), input.sizes())) : result;
    ir::Node node{.family = ir::Family::CausalConv,
                  .dims = {input.size(0), input.size(1), input.size(2), weight.size(1), 0},
                  .inputs = {floats(input), floats(weight), {}},
                  .stores = {{recorder.read(out), cast(sum, dtype_of(out))}, {}}};
    if (past.defined()) {
      node.dims[family::kPastSteps] = past.size(2);
      node.inputs[family::kPast] = floats(past);
      node.stores[family::kNewPast] = {recorder.read(new_past), cast(result, dtype_of(new_past))};
    }
    recorder.add(std::move(node));
    recorder.run();
  });
  return out;
}

at::Tensor causal_conv(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias) {
  return convolve_causally(input, weight, bias, {}, {});
}

std::tuple<at::Tensor, at::Tensor> causal_conv_step(const at::Tensor& input, const at::Tensor& weight,
                                                    const OptionalTensor& bias, const at::Tensor& past) {
  TORCH_CHECK(input.dim() == 3 && input.size(1) == 1 && past.dim() == 3 && past.size(0) == input.size(0) &&
                  past.size(1) == input.size(2) && past.size(2) > 0 && past.size(2) <= ir::causal_conv::kMaxTaps,
              "causal_conv_step: expected one step, and a past of shape (batch, channels, up to ",
              ir::causal_conv::kMaxTaps, " steps), but got ", input.sizes(), " and ", past.sizes());
  const at::Tensor new_past = new_tensor(past.sizes(), {}, past.scalar_type(), past.device());
  return {convolve_causally(input, weight, bias, past, new_past), new_past};
}

}  // namespace

void define_linear_attention_ops(Registry& /*ops*/) {
  auto* library = new torch::Library(torch::Library::FRAGMENT, "torchwick", std::nullopt, __FILE__, __LINE__);
  library->def(
      "recur(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor? erasure, Tensor? state, float scale, "
      "float? norm_epsilon) -> (Tensor, Tensor)");
  library->def("causal_conv(Tensor input, Tensor weight, Tensor? bias) -> Tensor");
  library->def("causal_conv_step(Tensor input, Tensor weight, Tensor? bias, Tensor past) -> (Tensor, Tensor)");
  library->impl("recur", torch::dispatch(c10::DispatchKey::PrivateUse1, &recur));
  library->impl("causal_conv", torch::dispatch(c10::DispatchKey::PrivateUse1, &causal_conv));
  library->impl("causal_conv_step", torch::dispatch(c10::DispatchKey::PrivateUse1, &causal_conv_step));
}

}  // namespace torchwick::backend
