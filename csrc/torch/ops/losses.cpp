#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>

#include "torch/ops/picked.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using In = const Operands&;

// A loss of each element. The functions take the prediction, the target and the arguments, in which `extra` is the
// position of the one that is particular to the loss.
struct Loss {
  using Function = Expr (*)(const Expr& x, const Expr& y, In arguments, size_t extra);

  const char* name;
  size_t reduction;
  size_t extra;
  Function value;
  Function slope;
};

// Quadratic within `limit` of zero, and linear beyond.
Expr huber(const Expr& error, const Expr& limit) {
  const Expr size = unary(Op::Abs, error);
  return where(less(size, limit), real(0.5) * size * size, limit * (size - real(0.5) * limit));
}

Expr weighted(const Expr& value, In arguments, size_t weight) {
  return is_given(arguments.raw(weight).toOptional<Tensor>()) ? value * arguments[weight] : value;
}

Expr cross_entropy(const Expr& x, const Expr& y, In arguments, size_t weight) {
  const auto is_chance = [](const Expr& p) { return less_equal(real(0), p) & less_equal(p, real(1)); };
  const Expr sound =
      ir::apply(Op::Require, {is_chance(x) & is_chance(y), ir::int32(static_cast<int>(ir::Fault::BadProbabilities))});
  const Expr value =
      (y - real(1)) * maximum(unary(Op::Log1p, -x), real(-100)) - y * maximum(unary(Op::Log, x), real(-100));
  return weighted(where(sound, value, real(0)), arguments, weight);
}

using X = const Expr&;
constexpr Loss kLosses[] = {
    {"mse_loss", 2, 0, [](X x, X y, In, size_t) { return (x - y) * (x - y); },
     [](X x, X y, In, size_t) { return real(2) * (x - y); }},
    {"huber_loss", 2, 3,
     [](X x, X y, In given, size_t delta) {
       TORCH_CHECK(given.raw(delta).toDouble() > 0, "huber_loss does not support non-positive values for delta.");
       return huber(x - y, given[delta]);
     },
     [](X x, X y, In given, size_t delta) { return minimum(maximum(x - y, -given[delta]), given[delta]); }},
    {"smooth_l1_loss", 2, 3,
     [](X x, X y, In given, size_t beta) {
       TORCH_CHECK(given.raw(beta).toDouble() >= 0, "smooth_l1_loss does not support negative values for beta.");
       return given.raw(beta).toDouble() > 0 ? huber(x - y, given[beta]) / given[beta] : unary(Op::Abs, x - y);
     },
     [](X x, X y, In given, size_t beta) {
       return where(less(unary(Op::Abs, x - y), given[beta]), (x - y) / given[beta], unary(Op::Sign, x - y));
     }},
    {"binary_cross_entropy", 3, 2, cross_entropy,
     [](X x, X y, In given, size_t weight) {
       return weighted((x - y) / maximum((real(1) - x) * x, real(1e-12)), given, weight);
     }},
};

void define_loss(Registry& ops, const Loss& loss) {
  ops.define(loss.name, [&loss](Call& call, const Tensor& self, const Tensor& target) {
    const at::ScalarType dtype = c10::promoteTypes(self.scalar_type(), target.scalar_type());
    const at::DimVector shape = at::infer_size_dimvector(self.sizes(), target.sizes());
    const Operands x(call, dtype, shape);
    TORCH_CHECK_NOT_IMPLEMENTED(x.is_float(), loss.name, " is not implemented for ", dtype);
    const int64_t reduction = x.raw(loss.reduction).toInt();
    const int64_t count = c10::multiply_integers(shape);
    Expr value = loss.value(x[0], x[1], x, loss.extra);
    if (reduction != at::Reduction::None) value = call.reduce(Op::Add, value, 1, count);
    if (reduction == at::Reduction::Mean) value = value / real(static_cast<double>(count));
    call.write(call.set_output(reduction == at::Reduction::None ? shape : at::DimVector(), self.options().dtype(dtype)),
               value);
  });
  ops.define(fmt::format("{}_backward", loss.name), [&loss](Call& call, const Tensor& /*gradient*/, const Tensor& self,
                                                            const Tensor& target) {
    require_float(self, loss.name);
    const Tensor& out = call.set_output(at::infer_size_dimvector(self.sizes(), target.sizes()), self.options());
    const Operands x(call, self.scalar_type());
    const double share =
        x.raw(loss.reduction + 1).toInt() == at::Reduction::Mean ? 1 / static_cast<double>(out.numel()) : 1;
    x.write(x[0] * real(share) * loss.slope(x[1], x[2], x, loss.extra + 1));
  });
}

// The targets of a negative log-likelihood, and the weight of each.
struct Targets {
  Targets(Call& call, const Tensor& scores, const Tensor& target, const OptionalTensor& weights, int64_t ignored)
      : class_dim(scores.dim() > 1 ? 1 : 0), shape(with_size(scores.sizes(), class_dim, 1)) {
    require_float(scores, "nll_loss");
    TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
                "expected target dtype to be Long or Byte, but got ", target.scalar_type());
    TORCH_CHECK(scores.dim() == 1 ? target.numel() == 1
                                  : target.dim() > 0 && target.unsqueeze(1).sizes() == at::IntArrayRef(shape),
                "size mismatch (got input: ", scores.sizes(), ", target: ", target.sizes(), ")");
    const int64_t classes = scores.size(class_dim);
    const Expr given = cast(call.read(target), DType::I64);
    counts = ~equal(given, scalar(ignored, DType::I64));
    index = where(counts, given, scalar(0, DType::I64));
    weight = real(1);
    if (is_given(weights)) {
      TORCH_CHECK(weights->sizes() == at::IntArrayRef(classes) && weights->dtype() == scores.dtype(),
                  "weight tensor should have the input's dtype and be defined for all ", classes, " classes, but got ",
                  weights->dtype(), " of shape ", weights->sizes());
      weight = widened(pick(call, weights.value(), 0, {target.numel()}, index).elements());
    }
  }

  int64_t class_dim;
  at::DimVector shape;
  Expr counts;
  Expr index;
  Expr weight;
};

void negative_likelihood(Call& call, const Tensor& self, const Tensor& target, const OptionalTensor& weights,
                         int64_t reduction, int64_t ignored) {
  TORCH_CHECK(self.dim() > 0, "nll_loss expects an input with a dimension of classes");
  const Targets targets(call, self, target, weights, ignored);
  const Expr score = widened(pick(call, self, targets.class_dim, targets.shape, targets.index).elements());
  const Expr losses = where(targets.counts, -score * targets.weight, real(0));
  const Tensor& total_weight = call.set_output(1, {}, {}, self.options());
  if (reduction == at::Reduction::None && self.dim() > 1) {
    call.write(total_weight, real(0));
    return call.write(call.set_output(target.sizes(), self.options()), losses);
  }
  const Expr weight = call.reduce(Op::Add, where(targets.counts, targets.weight, real(0)), 1, target.numel());
  const Expr total = call.reduce(Op::Add, losses, 1, target.numel());
  call.write(total_weight, weight);
  call.write(call.set_output({}, self.options()), reduction == at::Reduction::Mean ? total / weight : total);
}

void negative_likelihood_backward(Call& call, const Tensor& gradient, const Tensor& self, const Tensor& target,
                                  const OptionalTensor& weights, int64_t reduction, int64_t ignored,
                                  const Tensor& total_weight) {
  const Targets targets(call, self, target, weights, ignored);
  Expr slope = -widened(call.read(gradient, target.sizes())) * targets.weight;
  if (reduction == at::Reduction::Mean) slope = slope / widened(call.read(total_weight, target.sizes()));
  const Tensor& out = call.set_output(self.sizes(), self.options());
  call.write(out, real(0));
  pick(call, out, targets.class_dim, targets.shape, targets.index).only_where(targets.counts).assign(call, slope);
}

}  // namespace

void define_loss_ops(Registry& ops) {
  for (const Loss& loss : kLosses) define_loss(ops, loss);
  for (const std::string name : {"nll_loss", "nll_loss2d"}) {
    ops.define(name + "_forward", &negative_likelihood);
    ops.define(name + "_backward", &negative_likelihood_backward);
  }
}

}  // namespace torchwick::backend
