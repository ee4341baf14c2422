#include <ATen/TensorOperators.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>

#include "torch/dispatch/registry.h"
#include "torch/errors.h"

// Small systems, such as those of a diffusion scheduler or a camera. Each column costs a few dispatches.
namespace torchwick::backend {
namespace {

using at::Tensor;

constexpr int64_t kLargestSystem = 16;

// As LAPACK gives them: rows count from 1, and `singular_at` is 0 unless a pivot is.
struct Solution {
  Tensor result;
  Tensor factors;
  Tensor pivots;
  Tensor singular_at;
};

void require_small_system(const Tensor& matrix) {
  if (matrix.scalar_type() != at::kFloat || matrix.dim() < 2 || matrix.numel() == 0 ||
      matrix.size(-1) != matrix.size(-2) || matrix.size(-1) > kLargestSystem) {
    fail<Unsupported>("for other matrices than square Float ones of up to {} rows", kLargestSystem);
  }
}

// Gaussian elimination with partial pivoting.
Solution solve_system(const Tensor& matrix, const Tensor& sides) {
  const int64_t size = matrix.size(-1);
  const Tensor rows = at::arange(size, matrix.options().dtype(at::kLong)).unsqueeze(1);
  Tensor all = at::cat({matrix, sides}, -1);
  std::vector<Tensor> pivots;
  for (int64_t k = 0; k < size; ++k) {
    const Tensor chosen = all.slice(-2, k).narrow(-1, k, 1).abs().argmax(-2, true) + k;
    pivots.push_back(chosen.squeeze(-1) + 1);
    all = all.gather(-2, chosen.where(rows == k, rows.where(rows != chosen, k)).expand_as(all));
    const Tensor row = all.narrow(-2, k, 1);
    const Tensor pivot = row.narrow(-1, k, 1);
    const Tensor below = all.slice(-2, k + 1);
    below.slice(-1, k + 1).sub_(below.narrow(-1, k, 1).div_(pivot.where(pivot != 0, 1)) * row.slice(-1, k + 1));
  }
  const Tensor factors = all.narrow(-1, 0, size).contiguous();
  const Tensor result = all.slice(-1, size).clone(at::MemoryFormat::Contiguous);
  for (int64_t k = size; k-- > 0;) {
    const Tensor column = factors.narrow(-1, k, 1);
    result.narrow(-2, 0, k).sub_(column.narrow(-2, 0, k) * result.narrow(-2, k, 1).div_(column.narrow(-2, k, 1)));
  }
  const Tensor is_zero = factors.diagonal(0, -2, -1) == 0;
  return {result, factors, at::cat(pivots, -1).to(at::kInt),
          ((is_zero.to(at::kInt).argmax(-1) + 1) * is_zero.any(-1)).to(at::kInt)};
}

void check_regular(const Solution& solution, const char* op, const Tensor& matrix) {
  at::_linalg_check_errors(solution.singular_at, op, matrix.dim() == 2);
}

void solve_linear(Call& call, const Tensor& matrix, const Tensor& sides, bool from_left, bool checks) {
  require_small_system(matrix);
  const at::IntArrayRef all_but_last = matrix.sizes().slice(0, matrix.dim() - 1);
  const bool are_vectors = sides.sizes() == all_but_last;
  const Tensor columns = are_vectors ? sides.unsqueeze(-1) : sides;
  if (!from_left || sides.dtype() != matrix.dtype() || columns.dim() != matrix.dim() ||
      columns.sizes().slice(0, all_but_last.size()) != all_but_last) {
    fail<Unsupported>("for systems that broadcast, or are solved from the right");
  }
  const Solution solution = solve_system(matrix, columns);
  if (checks) check_regular(solution, "torch.linalg.solve_ex", matrix);
  call.deliver(are_vectors ? solution.result.squeeze(-1) : solution.result);
  call.deliver(solution.factors, 1);
  call.deliver(solution.pivots, 2);
  call.deliver(solution.singular_at, 3);
}

void invert(Call& call, const Tensor& matrix, bool checks) {
  require_small_system(matrix);
  const Solution solution = solve_system(matrix, at::eye(matrix.size(-1), matrix.options()).expand_as(matrix));
  if (checks) check_regular(solution, "linalg.inv_ex", matrix);
  call.deliver(solution.result);
  call.deliver(solution.singular_at, 1);
}

}  // namespace

void define_linear_system_ops(Registry& ops) {
  ops.define("_linalg_solve_ex", &solve_linear);
  ops.define("linalg_inv_ex", &invert);
}

}  // namespace torchwick::backend
