#include <numeric>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using Wanted = std::array<bool, 3>;

struct Standardized {
  Expr mean;
  Expr scale;
  Expr normed;
};

Standardized standardize(const Rows& rows, const Tensor& input, double epsilon) {
  const Expr value = widened(rows.read(input));
  const Expr mean = rows.mean(value);
  const Expr centred = value - rows.spread(mean);
  const Expr scale = unary(Op::Rsqrt, rows.mean(centred * centred) + real(epsilon));
  return {mean, scale, centred * rows.spread(scale)};
}

// A norm with statistics and parameters for each of `rows`, as one multiply-add from two small tables. The large work
// is then short enough to move into its neighbours.
Expr scaled_and_shifted(Call& call, const Rows& rows, const Expr& value, const Expr& mean, Expr scale,
                        const Expr& weight, const Expr& bias) {
  if (weight) scale = scale * weight;
  const Expr shift = call.stored(bias ? bias - mean * scale : -(mean * scale), rows.count());
  return value * rows.spread(call.stored(scale, rows.count())) + rows.spread(shift);
}

void layer_norm(Call& call, const Tensor& self, const Dims& shape, const std::optional<Tensor>& weight,
                const std::optional<Tensor>& bias, double epsilon) {
  const int64_t first = self.dim() - std::ssize(shape);
  TORCH_CHECK(!shape.empty() && first >= 0 && self.sizes().slice(first) == at::IntArrayRef(shape),
              "Given normalized_shape=", shape, ", expected input with shape [*, ", shape, "], but got input of size ",
              self.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_floating_point(), "layer_norm is not implemented for ", self.scalar_type());
  Dims dims(shape.size());
  std::iota(dims.begin(), dims.end(), first);
  const Rows rows(call, self.sizes(), dims);

  auto [mean, scale, normed] = standardize(rows, self, epsilon);
  for (const auto& [parameter, op] : {std::pair(&weight, Op::Mul), std::pair(&bias, Op::Add)}) {
    if (!parameter->has_value() || !parameter->value().defined()) continue;
    const Tensor& tensor = parameter->value();
    TORCH_CHECK(tensor.sizes() == at::IntArrayRef(shape), "Expected weight and bias to have the normalized_shape ",
                shape, ", but got ", tensor.sizes());
    normed = ir::apply(op, {normed, cast(call.read(tensor, self.sizes()), DType::F32)});
  }
  call.write(call.set_output(self.sizes(), self.options()), normed);
  call.write(call.set_output(1, rows.reduced_shape(true), {}, self.options().dtype(at::kFloat)), mean);
  call.write(call.set_output(2, rows.reduced_shape(true), {}, self.options().dtype(at::kFloat)), scale);
}

// Every norm sees its input as (items, groups, channels, places), with a parameter for each channel of each group.
class Grouped {
 public:
  Grouped(Call& call, const std::array<int64_t, 4>& shape, bool across_items)
      : call_(call),
        shape_(shape),
        statistics_shape_{across_items ? 1 : shape[0], shape[1], 1, 1},
        rows_(call, shape, across_items ? Dims{0, 2, 3} : Dims{2, 3}) {}

  Tensor whole(const Tensor& tensor) const { return tensor.reshape(shape_); }
  Tensor statistic(const Tensor& tensor) const { return tensor.reshape(statistics_shape_).expand(shape_); }
  Tensor parameter(const Tensor& tensor) const { return tensor.reshape({1, shape_[1], shape_[2], 1}).expand(shape_); }

  void forward(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias, double epsilon) const {
    const auto [mean, scale, normed] = standardize(rows_, whole(input), epsilon);
    const Tensor& out = call_.set_output(input.sizes(), input.options());
    if (out.numel() > 0) {
      const auto of_group = [&](const Expr& each) {
        return reindex(each, {ir::repeating(rows_.count(), shape_[2], 1)});
      };
      const auto of_channel = [&](const OptionalTensor& each) {
        return is_given(each) ? cast(call_.read(parameter(each.value()).select(3, 0)), DType::F32) : Expr();
      };
      call_.write(out, scaled_and_shifted(call_, Rows(call_, shape_, 3), widened(call_.read(input)), of_group(mean),
                                          of_group(scale), of_channel(weight), of_channel(bias)));
    }
    call_.write(call_.set_output(1, {shape_[0], shape_[1]}, {}, input.options().dtype(at::kFloat)), mean);
    call_.write(call_.set_output(2, {shape_[0], shape_[1]}, {}, input.options().dtype(at::kFloat)), scale);
  }

  // `fixed` statistics do not depend on the input.
  void backward(const Tensor& gradient, const Tensor& input, const Tensor& mean, const Tensor& scale,
                const OptionalTensor& weight, at::IntArrayRef parameter_shape, Wanted wanted,
                bool fixed = false) const {
    require_float(input, "a norm's backward pass");
    const std::array tensors = {whole(gradient), whole(input), statistic(mean), statistic(scale)};
    const auto read = [&](const Rows& rows, size_t which) { return cast(rows.read(tensors[which]), DType::F32); };
    const auto normed = [&](const Rows& rows) { return (read(rows, 1) - read(rows, 2)) * read(rows, 3); };

    if (wanted[0]) {
      Expr g = read(rows_, 0);
      if (is_given(weight)) g = g * widened(rows_.read(parameter(weight.value())));
      if (!fixed) g = g - rows_.spread(rows_.mean(g)) - normed(rows_) * rows_.spread(rows_.mean(g * normed(rows_)));
      call_.store(rows_.read(whole(call_.set_output(input.sizes(), input.options()))), g * read(rows_, 3));
    }
    const Rows channels(call_, shape_, Dims{0, 3});
    for (size_t output = 1; output < 3; ++output) {
      if (!wanted[output]) continue;
      const Expr terms = output == 1 ? read(channels, 0) * normed(channels) : read(channels, 0);
      call_.write(call_.set_output(output, parameter_shape, {}, (is_given(weight) ? weight.value() : input).options()),
                  channels.reduce(Op::Add, terms));
    }
  }

 private:
  Call& call_;
  std::array<int64_t, 4> shape_;
  std::array<int64_t, 4> statistics_shape_;
  Rows rows_;
};

void layer_norm_backward(Call& call, const Tensor& gradient, const Tensor& input, const Dims& shape, const Tensor& mean,
                         const Tensor& scale, const OptionalTensor& weight, const OptionalTensor& /*bias*/,
                         Wanted wanted) {
  Grouped(call, {mean.numel(), 1, c10::multiply_integers(shape), 1}, false)
      .backward(gradient, input, mean, scale, weight, shape, wanted);
}

void group_norm(Call& call, const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                int64_t items, int64_t channels, int64_t places, int64_t groups, double epsilon) {
  require_float(input, "group_norm");
  TORCH_CHECK(groups > 0 && channels % groups == 0, "group_norm cannot divide ", channels, " channels into ", groups,
              " groups");
  Grouped(call, {items, groups, channels / groups, places}, false).forward(input, weight, bias, epsilon);
}

void group_norm_backward(Call& call, const Tensor& gradient, const Tensor& input, const Tensor& mean,
                         const Tensor& scale, const OptionalTensor& weight, int64_t items, int64_t channels,
                         int64_t places, int64_t groups, Wanted wanted) {
  TORCH_CHECK(groups > 0, "group_norm needs at least one group");
  Grouped(call, {items, groups, channels / groups, places}, false)
      .backward(gradient, input, mean, scale, weight, {channels}, wanted);
}

void batch_norm(Call& call, const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                const OptionalTensor& running_mean, const OptionalTensor& running_variance, bool training,
                double momentum, double epsilon) {
  require_float(input, "batch_norm");
  TORCH_CHECK(input.dim() >= 2, "batch_norm expects at least 2 dimensions, but got shape ", input.sizes());
  TORCH_CHECK(is_given(running_mean) == is_given(running_variance) && (training || is_given(running_mean)),
              "batch_norm needs both running_mean and running_var, or neither in training");
  Dims others(input.dim() - 1);
  std::iota(others.begin() + 1, others.end(), 2);
  const Rows rows(call, input.sizes(), others);
  const auto per_channel = [&](const OptionalTensor& tensor) {
    TORCH_CHECK(tensor.value().numel() == rows.count(), "batch_norm's parameters should contain ", rows.count(),
                " elements, not ", tensor.value().numel());
    return cast(call.read(tensor.value()), DType::F32);
  };
  TORCH_CHECK(!training || input.numel() > 0, "input tensor must have at least one element, but got shape ",
              input.sizes());

  const Expr value = widened(rows.read(input));
  const Expr mean = training ? rows.mean(value) : per_channel(running_mean);
  const Expr centred = value - rows.spread(mean);
  const Expr variance = training ? rows.mean(centred * centred) : per_channel(running_variance);
  const Expr scale = unary(Op::Rsqrt, variance + real(epsilon));
  const auto if_given = [&](const OptionalTensor& tensor) { return is_given(tensor) ? per_channel(tensor) : Expr(); };
  call.store(rows.read(call.set_output_like(input, input.sizes())),
             scaled_and_shifted(call, rows, value, mean, scale, if_given(weight), if_given(bias)));

  const int64_t saved = training ? rows.count() : 0;
  call.write(call.set_output(1, {saved}, {}, input.options().dtype(at::kFloat)), mean);
  call.write(call.set_output(2, {saved}, {}, input.options().dtype(at::kFloat)), scale);
  if (!training || !is_given(running_mean)) return;
  const auto update = [&](const OptionalTensor& running, const Expr& seen) {
    call.write(running.value(), real(momentum) * seen + real(1 - momentum) * per_channel(running));
  };
  update(running_mean, mean);
  update(running_variance,
         variance * real(static_cast<double>(rows.length())) / real(static_cast<double>(rows.length() - 1)));
}

void batch_norm_backward(Call& call, const Tensor& gradient, const Tensor& input, const OptionalTensor& weight,
                         const OptionalTensor& running_mean, const OptionalTensor& running_variance,
                         const OptionalTensor& mean, const OptionalTensor& scale, bool training, double epsilon,
                         Wanted wanted) {
  require_float(input, "batch_norm");
  TORCH_CHECK(training ? is_given(mean) && is_given(scale) : is_given(running_mean) && is_given(running_variance),
              "batch_norm's backward pass lacks its statistics");
  const int64_t channels = input.size(1);
  Grouped(call, {input.size(0), channels, 1, c10::multiply_integers(input.sizes().slice(2))}, true)
      .backward(gradient, input, (training ? mean : running_mean).value(),
                training ? scale.value() : running_variance.value().to(at::kFloat).add(epsilon).rsqrt(), weight,
                {channels}, wanted, !training);
}

// A row for each index along `dim`.
Rows weight_rows(Call& call, const Tensor& direction, const Tensor& length, int64_t dim) {
  require_float(direction, "weight_norm");
  Dims others(direction.dim() + 1);
  std::iota(others.begin(), others.end(), 0);
  others.erase(others.begin() + at::maybe_wrap_dim(dim, direction.dim()));
  const Rows rows(call, direction.unsqueeze(-1).sizes(), others);
  TORCH_CHECK(length.numel() == rows.count(), "weight_norm expects ", rows.count(), " lengths, not ", length.numel());
  return rows;
}

void weight_norm(Call& call, const Tensor& direction, const Tensor& length, int64_t dim) {
  const Rows rows = weight_rows(call, direction, length, dim);
  const Expr value = widened(rows.read(direction));
  const Expr norm = unary(Op::Sqrt, rows.reduce(Op::Add, value * value));
  call.store(rows.read(call.set_output(direction.sizes(), direction.options())),
             value * rows.spread(widened(call.read(length)) / norm));
  call.write(call.set_output(1, length.sizes(), {}, length.options().dtype(at::kFloat)), norm);
}

void weight_norm_backward(Call& call, const Tensor& gradient, const Tensor& direction, const Tensor& length,
                          const Tensor& norms, int64_t dim) {
  const Rows rows = weight_rows(call, direction, length, dim);
  const Expr norm = widened(call.read(norms));
  const Expr unit = widened(rows.read(direction)) / rows.spread(norm);
  const Expr g = widened(rows.read(gradient));
  const Expr along = rows.reduce(Op::Add, g * unit);
  call.store(rows.read(call.set_output(direction.sizes(), direction.options())),
             (g - unit * rows.spread(along)) * rows.spread(widened(call.read(length)) / norm));
  call.write(call.set_output(1, length.sizes(), {}, length.options()), along);
}

}  // namespace

void define_normalization_ops(Registry& ops) {
  ops.define("_weight_norm_interface", &weight_norm);
  ops.define("_weight_norm_interface_backward", &weight_norm_backward);
  ops.define("native_layer_norm", &layer_norm);
  ops.define("native_layer_norm_backward", &layer_norm_backward);
  ops.define("native_group_norm", &group_norm);
  ops.define("native_group_norm_backward", &group_norm_backward);
  ops.define("native_batch_norm", &batch_norm);
  ops.define("_native_batch_norm_legit", &batch_norm);
  ops.define("_native_batch_norm_legit.out", &batch_norm);
  ops.define("_native_batch_norm_legit.no_stats",
             [](Call& call, const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                bool training, double momentum,
                double epsilon) { batch_norm(call, input, weight, bias, {}, {}, training, momentum, epsilon); });
  ops.define("native_batch_norm_backward", &batch_norm_backward);
}

}  // namespace torchwick::backend
