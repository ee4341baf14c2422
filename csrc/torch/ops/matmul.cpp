#include "torch/ops/matmul.h"

#include <ATen/ops/addmm_meta.h>
#include <ATen/ops/addmv_meta.h>
#include <ATen/ops/bmm_meta.h>
#include <ATen/ops/mm_meta.h>

#include "torch/ops/gradient_scaling.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Scalar;
using at::Tensor;
using ir::DType;
using ir::Expr;

// A smaller or narrower matmul costs little more in f32 than scaling its gradient would.
constexpr int64_t kFewestScaledProducts = int64_t{1} << 18;
constexpr int64_t kShortestScaled = 8;

struct Addend {
  const Tensor& tensor;
  const Scalar& beta;
  const Scalar& alpha;
};

// Over (batch, lines, depth), where `depth_dim` is the dimension that the matmul sums. Vectors have one line.
Expr operand(Call& call, const Tensor& tensor, int64_t depth_dim) {
  at::DimVector sizes(tensor.sizes());
  at::DimVector strides(tensor.strides());
  if (tensor.dim() > 1 && depth_dim == -2) {
    std::swap(sizes.end()[-1], sizes.end()[-2]);
    std::swap(strides.end()[-1], strides.end()[-2]);
  }
  return call.view(tensor, sizes, strides);
}

// Writes alpha * (left @ right) + beta * addend to the call's output.
void multiply(Call& call, const Tensor& left, const Tensor& right, const std::optional<Addend>& addend = std::nullopt) {
  const Tensor& out = call.output();
  TORCH_CHECK(left.scalar_type() == right.scalar_type(), "expected both matrices to have the same dtype, but got ",
              left.scalar_type(), " and ", right.scalar_type());
  Expr a = operand(call, left, -1);
  const Expr b = operand(call, right, -2);
  TORCH_CHECK_NOT_IMPLEMENTED(a->dtype != DType::Bool, "matmuls are not implemented for Bool");
  if (out.numel() == 0) return;

  const int64_t batch = left.dim() == 3 ? left.size(0) : 1;
  const int64_t rows = left.dim() > 1 ? left.size(-2) : 1;
  const int64_t columns = out.numel() / (batch * rows);
  const int64_t depth = left.size(-1);

  const bool plain = depth <= 1 || !is_float(a->dtype);
  Expr value = plain ? sum_products(call, a, b, {batch, rows, columns, depth}) : matmul_product();
  const bool is_large =
      std::min({rows, columns, depth}) >= kShortestScaled && out.numel() * depth >= kFewestScaledProducts;
  if (is_large && pays_to_scale(left)) {
    // With one unit, and in the order of its memory, so that a plan scales a gradient once for all the matmuls that
    // read it.
    const bool is_transposed = left.stride(-2) == 1;
    const auto [halves, unit] = scaled_to_f16(call, call.read(is_transposed ? left.mT() : left), 1, 1, left.numel());
    a = is_transposed ? transposed(halves, batch, depth, rows) : halves;
    value = value * reindex(unit, {ir::repeating(1, out.numel(), 1)});
  }
  if (addend && !addend->alpha.equal(1)) value = value * scalar(addend->alpha, value->dtype);
  if (addend && !addend->beta.equal(0)) {
    const Expr term = widened(call.read(addend->tensor, out.sizes()));
    value = value + (addend->beta.equal(1) ? term : term * scalar(addend->beta, value->dtype));
  }
  if (plain) return call.write(out, value);
  // One column lies in memory as one row does, and the kernels expect the large operand on the right.
  if (columns == 1 && rows > 1) return add_matmul(call, b, a, {batch, columns, rows, depth}, call.read(out), value);
  add_matmul(call, a, b, {batch, rows, columns, depth}, call.read(out), value);
}

template <class Meta>
void run_matmul(Call& call, const Tensor& left, const Tensor& right) {
  check<Meta>(call, left, right);
  multiply(call, left, right);
}

template <class Meta>
void run_matmul_plus(Call& call, const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
                     const Scalar& alpha) {
  TORCH_CHECK(self.scalar_type() == right.scalar_type(),
              "the added tensor and the matrices must have the same dtype, but got ", self.scalar_type(), " and ",
              right.scalar_type());
  check<Meta>(call, self, left, right, beta, alpha);
  multiply(call, left, right, Addend{self, beta, alpha});
}

// PyTorch's own copies the addend into the output, a dispatch that the epilogue saves.
struct BatchedPlusMeta : structured_bmm {
  void meta(const Tensor& /*self*/, const Tensor& left, const Tensor& right, const Scalar& /*beta*/,
            const Scalar& /*alpha*/) {
    structured_bmm::meta(left, right);
  }
};

void dot(Call& call, const Tensor& self, const Tensor& other) {
  TORCH_CHECK(self.dim() == 1 && self.sizes() == other.sizes(),
              "dot expects two vectors of one length, but got shapes ", self.sizes(), " and ", other.sizes());
  call.set_output({}, self.options());
  multiply(call, self, other);
}

}  // namespace

Expr sum_products(Recorder& recorder, const Expr& left, const Expr& right, const MatmulShape& shape) {
  const auto [batch, rows, columns, depth] = shape;
  if (depth == 0) return ir::constant(0, compute_type(left->dtype));
  const Expr terms = widened(reindex(left, {ir::repeating(batch * rows, columns, depth)})) *
                     widened(reindex(right, {ir::repeating(batch, rows, columns * depth)}));
  return depth == 1 ? terms : recorder.reduce(ir::Op::Add, terms, batch * rows * columns, depth);
}

Expr transposed(const Expr& matrices, int64_t batch, int64_t height, int64_t width) {
  return reindex(matrices, {ir::Layout({{batch, height * width}, {width, 1}, {height, width}})});
}

void define_matmul_ops(Registry& ops) {
  ops.define("mm", &run_matmul<structured_mm>);
  ops.define("bmm", &run_matmul<structured_bmm>);
  ops.define("addmm", &run_matmul_plus<structured_addmm>);
  ops.define("addmv", &run_matmul_plus<structured_addmv>);
  ops.define("baddbmm", &run_matmul_plus<BatchedPlusMeta>);
  ops.define("dot", &dot);
  ops.define("vdot", &dot);
  ops.define("addbmm", [](Call& call, const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
                          const Scalar& alpha) {
    TORCH_CHECK(left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0) && left.size(2) == right.size(1),
                "addbmm cannot multiply batches of shapes ", left.sizes(), " and ", right.sizes());
    run_matmul_plus<structured_addmm>(call, self, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta, alpha);
  });
}

}  // namespace torchwick::backend
