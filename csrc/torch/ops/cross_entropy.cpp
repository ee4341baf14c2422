#include "torch/ops/cross_entropy.h"

#include "torch/errors.h"
#include "torch/ops/picked.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {

std::tuple<at::Tensor, std::optional<at::Tensor>, std::optional<at::Tensor>> cross_entropy(
    const at::Tensor& logits, const at::Tensor& targets, int64_t ignored, bool wants_gradient, bool wants_entropy) {
  using ir::Expr;
  using ir::Op;
  TORCH_CHECK(logits.dim() == 2 && logits.is_floating_point() && targets.sizes() == logits.sizes().slice(0, 1),
              "cross_entropy expects rows of logits and a target for each, but got shapes ", logits.sizes(), " and ",
              targets.sizes());
  return with_torch_errors([&] {
    Call call;
    const Rows rows(call, logits.sizes(), 1);
    const Expr given = cast(call.read(targets), ir::DType::I64);
    const Expr is_ignored = equal(given, ir::constant(ignored, ir::DType::I64));
    const Expr target = where(is_ignored, ir::constant(0, ir::DType::I64), given);
    const Expr scores = widened(rows.read(logits));
    const Expr largest = rows.reduce(Op::Maximum, scores);
    const Expr weights = unary(Op::Exp, scores - rows.spread(largest));
    const Expr total = rows.reduce(Op::Add, weights);

    const at::Tensor losses = logits.new_empty({rows.count()}, at::kFloat);
    const Expr chosen = widened(pick(call, logits, 1, {rows.count(), 1}, target).elements());
    call.write(losses, where(is_ignored, real(0), unary(Op::Log, total) + (largest - chosen)));
    std::optional<at::Tensor> gradient;
    if (wants_gradient) {
      const Expr is_target = equal(rows.column(), rows.spread(cast(target, ir::DType::I32)));
      call.write(
          gradient.emplace(logits.new_empty(logits.sizes())),
          where(rows.spread(is_ignored), real(0), weights / rows.spread(total) - cast(is_target, ir::DType::F32)));
    }
    std::optional<at::Tensor> entropies;
    if (wants_entropy) {
      const Expr terms = where(equal(weights, real(0)), real(0), weights * (scores - rows.spread(largest)));
      call.write(entropies.emplace(losses.new_empty(losses.sizes())),
                 unary(Op::Log, total) - rows.reduce(Op::Add, terms) / total);
    }
    call.run();
    return std::tuple(losses, gradient, entropies);
  });
}

}  // namespace torchwick::backend
