#include "torch/ops/pointwise.h"
#include "torch/ops/taps.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::Expr;

// `amounts` has a pair for each dimension, from the last one back.
std::vector<Taps> padding_taps(at::IntArrayRef shape, const Dims& amounts, size_t dims, bool reflects) {
  TORCH_CHECK(amounts.size() == 2 * dims, "padding size is expected to be ", 2 * dims, ", but got: ", amounts.size());
  check_spatial(shape, dims, "padding");
  std::vector<Taps> all;
  for (size_t pair = dims; pair-- > 0;) {
    const int64_t size = shape[shape.size() - 1 - pair];
    const int64_t before = amounts[2 * pair];
    const int64_t after = amounts[2 * pair + 1];
    TORCH_CHECK(!reflects || std::max(before, after) < size,
                "Padding size should be less than the corresponding input ", "dimension, but got padding (", before,
                ", ", after, ") for a dimension of size ", size);
    TORCH_CHECK(before + size + after > 0, "padding (", before, ", ", after, ") leaves nothing of a dimension of size ",
                size);
    Taps& taps = all.emplace_back(before + size + after, 1);
    Expr at = taps.output() - ir::int32(before);
    if (reflects) at = minimum(unary(ir::Op::Abs, at), ir::int32(2 * (size - 1)) - at);
    taps.source = minimum(maximum(at, ir::int32(0)), ir::int32(size - 1));
  }
  return all;
}

}  // namespace

void define_padding_ops(Registry& ops) {
  for (const bool reflects : {false, true}) {
    for (const size_t dims : {1, 2, 3}) {
      const std::string name = fmt::format("{}_pad{}d", reflects ? "reflection" : "replication", dims);
      ops.define(name, [=](Call& call, const Tensor& self, const Dims& amounts) {
        resample(call, self, padding_taps(self.sizes(), amounts, dims, reflects));
      });
      ops.define(name + "_backward", [=](Call& call, const Tensor& gradient, const Tensor& self, const Dims& amounts) {
        resample_backward(call, gradient, self.sizes(), padding_taps(self.sizes(), amounts, dims, reflects));
      });
    }
  }
}

}  // namespace torchwick::backend
