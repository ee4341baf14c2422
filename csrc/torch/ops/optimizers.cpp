#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "runtime/devices.h"
#include "torch/errors.h"
#include "torch/ops/pointwise.h"

// Fused optimizer steps, the ops on lists of tensors that go with them, and the ops of GradScaler.
namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using Tensors = std::vector<Tensor>;

using Group = std::span<const size_t>;

// Tensors of one size go together, so that few plans differ.
void for_each_group(at::TensorList tensors, size_t most, const std::function<void(Group)>& work) {
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  const auto kind = [&](size_t i) { return std::tuple(tensors[i].device().index(), tensors[i].numel()); };
  std::ranges::stable_sort(order, {}, kind);
  for (std::span rest(order); !rest.empty();) {
    const auto candidates = rest.first(std::min(most, rest.size()));
    const auto group = rest.first(std::ranges::count(candidates, kind(rest[0]), kind));
    work(group);
    rest = rest.subspan(group.size());
  }
}

// Runs each stage for a group of the tensors, as one plan. The compiler joins a stage's maps into as few dispatches as
// the bindings allow.
void run_in_groups(Call& call, at::TensorList tensors, std::initializer_list<std::function<void(size_t)>> stages) {
  constexpr size_t kGroup = 28;
  for_each_group(tensors, kGroup, [&](Group group) {
    for (const auto& stage : stages) std::ranges::for_each(group, stage);
    call.run();
  });
}

// One parameter's step. Nothing is written if the scaler found a gradient that is not finite.
class Update {
 public:
  Update(Call& call, const Tensor& parameter, const OptionalTensor& overflowed)
      : call_(call), shape_(parameter.sizes()) {
    if (is_given(overflowed)) proceeds_ = equal((*this)[overflowed.value()], real(0));
  }

  Expr operator[](const Tensor& tensor) const {
    return cast(call_.read(tensor.numel() == 1 ? tensor.squeeze() : tensor, shape_), DType::F32);
  }
  Expr number(const c10::IValue& value) const {
    return value.isTensor() ? (*this)[value.toTensor()] : real(value.toDouble());
  }
  void set(const Tensor& tensor, const Expr& value) const {
    TORCH_CHECK(tensor.sizes() == shape_, "an optimizer's state has shape ", tensor.sizes(), ", not ", shape_);
    call_.store(call_.read(tensor), value, proceeds_);
  }

  Expr gradient(const Tensor& tensor, const OptionalTensor& scale, bool maximize) const {
    if (is_given(scale)) set(tensor, (*this)[tensor] / (*this)[scale.value()]);
    return maximize ? -(*this)[tensor] : (*this)[tensor];
  }

 private:
  Call& call_;
  at::IntArrayRef shape_;
  Expr proceeds_;
};

template <bool kDecoupled>
void adam(Call& call, const Tensors& parameters, const Tensors& gradients, const Tensors& means, const Tensors& squares,
          const Tensors& peaks, const Tensors& steps, const c10::IValue& rate, double beta1, double beta2, double decay,
          double epsilon, bool keeps_peaks, bool maximize, const OptionalTensor& scale,
          const OptionalTensor& overflowed) {
  // Each is a plan of its own, so the dtypes must be settled first.
  for (const Tensor& parameter : parameters) require_float(parameter, "a fused optimizer");
  const auto update_moments = [&](size_t i) {
    const Update x(call, parameters[i], overflowed);
    Expr gradient = x.gradient(gradients.at(i), scale, maximize);
    if (!kDecoupled && decay != 0) gradient = gradient + x[parameters[i]] * real(decay);
    x.set(means.at(i), x[means.at(i)] + (gradient - x[means.at(i)]) * real(1 - beta1));
    x.set(squares.at(i), x[squares.at(i)] * real(beta2) + gradient * gradient * real(1 - beta2));
    if (keeps_peaks) x.set(peaks.at(i), maximum(x[peaks.at(i)], x[squares[i]]));
  };
  const auto update_parameter = [&](size_t i) {
    const Update x(call, parameters[i], overflowed);
    const auto unbiased = [&](double beta) {
      return beta > 0 ? -unary(Op::Expm1, x[steps.at(i)] * real(std::log(beta))) : real(1);
    };
    Expr value = x[parameters[i]];
    if (kDecoupled) value = value - value * x.number(rate) * real(decay);
    const Expr spread = unary(Op::Sqrt, x[(keeps_peaks ? peaks : squares)[i]] / unbiased(beta2)) + real(epsilon);
    x.set(parameters[i], value - x.number(rate) / unbiased(beta1) * x[means[i]] / spread);
  };
  run_in_groups(call, parameters, {update_moments, update_parameter});
}

void sgd(Call& call, const Tensors& parameters, const Tensors& gradients, const Tensors& velocities, double decay,
         double momentum, const c10::IValue& rate, double dampening, bool nesterov, bool maximize, bool is_first,
         const OptionalTensor& scale, const OptionalTensor& overflowed) {
  for (const Tensor& parameter : parameters) require_float(parameter, "a fused optimizer");
  const auto update = [&](size_t i) {
    const Update x(call, parameters[i], overflowed);
    Expr step = x.gradient(gradients.at(i), scale, maximize);
    if (decay != 0) step = step + x[parameters[i]] * real(decay);
    if (momentum != 0) {
      const Tensor& velocity = velocities.at(i);
      x.set(velocity, is_first ? step : x[velocity] * real(momentum) + step * real(1 - dampening));
      step = nesterov ? step + x[velocity] * real(momentum) : x[velocity];
    }
    x.set(parameters[i], x[parameters[i]] - x.number(rate) * step);
  };
  run_in_groups(call, parameters, {update});
}

// Optimizers count their steps with the first of these, and clipping scales gradients with the second. Whatever is
// unusual takes the op for one tensor, with its checks.
bool are_plain_floats(at::TensorList tensors) {
  TORCH_CHECK(!tensors.empty(), "Tensor list must have at least one tensor.");
  return std::ranges::all_of(tensors, [&](const Tensor& each) {
    const std::optional<DType> dtype = find_dtype(each.scalar_type());
    return each.device() == tensors[0].device() && on_webgpu(each) && dtype && is_float(*dtype) &&
           each.layout() == at::kStrided && each.is_non_overlapping_and_dense() && !each.is_neg();
  });
}

void change_each(at::TensorList tensors, const std::function<Expr(const Update&, const Tensor&)>& changed) {
  with_torch_errors([&] {
    Call call;
    const auto change = [&](size_t i) {
      const Update x(call, tensors[i], std::nullopt);
      x.set(tensors[i], changed(x, tensors[i]));
      tensors[i].unsafeGetTensorImpl()->bump_version();
    };
    run_in_groups(call, tensors, {change});
  });
}

void add_to_each(at::TensorList tensors, const at::Scalar& number) {
  if (are_plain_floats(tensors) && !number.isComplex()) {
    return change_each(tensors, [&](const Update& x, const Tensor& each) { return x[each] + real(number.toDouble()); });
  }
  for (const Tensor& each : tensors) each.add_(number);
}

void multiply_each(at::TensorList tensors, const Tensor& factor) {
  TORCH_CHECK(factor.dim() == 0, "scalar tensor expected to be 0 dim but it has ", factor.dim(), " dimensions");
  if (are_plain_floats(tensors) && are_plain_floats({factor, tensors[0]})) {
    return change_each(tensors, [&](const Update& x, const Tensor& each) { return x[each] * x[factor]; });
  }
  for (const Tensor& each : tensors) each.mul_(factor);
}

// For clipping. Small tensors are the rows of one reduction, which reads all of them for each element.
Tensors norm_of_each(at::TensorList tensors, const at::Scalar& order, std::optional<at::ScalarType> dtype) {
  constexpr int64_t kLargestJoined = kMiB;
  constexpr int kMostJoined = 12;
  const auto is_usual = [&](const Tensor& each) { return each.dtype() == tensors[0].dtype() && !each.requires_grad(); };
  const bool is_plain = are_plain_floats(tensors) && std::ranges::all_of(tensors, is_usual) && !dtype && order.equal(2);
  const int bindings =
      is_plain ? runtime::open_device(tensors[0].device().index()).capabilities().max_storage_buffers : 0;
  Tensors norms(tensors.size());
  for_each_group(tensors, std::clamp(bindings / 2 - 1, 1, kMostJoined), [&](Group group) {
    const int64_t length = tensors[group[0]].numel();
    if (group.size() == 1 || length == 0 || length > kLargestJoined) {
      for (const size_t i : group) norms[i] = at::linalg_vector_norm(tensors[i], order, std::nullopt, false, dtype);
      return;
    }
    const Tensor joined = tensors[0].new_empty({std::ssize(group)});
    with_torch_errors([&] {
      Recorder recorder;
      std::vector<Expr> rows;
      for (const size_t i : group) rows.push_back(recorder.view(tensors[i], {length}, {1}));
      const Expr values = widened(ir::concat(std::move(rows), std::vector(group.size(), length), 1));
      recorder.write(joined, unary(Op::Sqrt, recorder.reduce(Op::Add, values * values, std::ssize(group), length)));
      recorder.run();
    });
    for (int64_t row = 0; row < std::ssize(group); ++row) norms[group[row]] = joined[row];
  });
  return norms;
}

void unscale(Call& call, const Tensors& gradients, const Tensor& overflowed, const Tensor& inverse_scale) {
  TORCH_CHECK(overflowed.numel() == 1 && inverse_scale.numel() == 1, "found_inf and inv_scale must have one element");
  for (const Tensor& gradient : gradients) require_float(gradient, "unscaling");
  for (const Tensor& gradient : gradients) {
    const Update x(call, gradient, std::nullopt);
    const Expr finite = less(unary(Op::Abs, x[gradient]), real(INFINITY));
    call.store(call.read(overflowed), real(1), ~call.reduce(Op::Minimum, finite, 1, gradient.numel()));
    x.set(gradient, x[gradient] * x[inverse_scale]);
    call.run();
  }
}

void update_scale(Call& call, const Tensor& scale, const Tensor& streak, const Tensor& overflowed, double growth,
                  double backoff, int64_t interval) {
  TORCH_CHECK(scale.numel() == 1 && streak.numel() == 1 && overflowed.numel() == 1 && streak.scalar_type() == at::kInt,
              "the scale, the int32 growth tracker and found_inf must each have one element");
  const Expr failed = cast(call.read(overflowed), DType::Bool);
  const Expr longer = call.read(streak) + ir::int32(1);
  const Expr due = equal(longer, ir::int32(interval));
  const Expr old = cast(call.read(scale), DType::F32);
  const Expr grown = old * real(growth);
  call.write(scale, where(failed, old * real(backoff), where(due & less(grown, real(INFINITY)), grown, old)));
  call.write(streak, where(failed | due, ir::int32(0), longer));
}

}  // namespace

void define_optimizer_ops(Registry& ops) {
  for (const std::string overload : {"", ".tensor_lr"}) {
    ops.define("_fused_adam_" + overload, &adam<false>);
    ops.define("_fused_adamw_" + overload, &adam<true>);
    ops.define("_fused_sgd_" + overload, &sgd);
  }
  ops.library().impl("_foreach_add_.Scalar", &add_to_each);
  ops.library().impl("_foreach_mul_.Tensor", &multiply_each);
  ops.library().impl("_foreach_norm.Scalar", &norm_of_each);
  ops.define("_amp_foreach_non_finite_check_and_unscale_", &unscale);
  ops.define("_amp_update_scale_", &update_scale);
}

}  // namespace torchwick::backend
