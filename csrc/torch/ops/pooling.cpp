#include "torch/ops/picked.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"
#include "torch/ops/taps.h"

namespace torchwick::backend {
namespace {

using at::IntArrayRef;
using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;

struct Windows {
  Dims sizes;
  Dims strides;
  Dims padding;
  Dims dilation;
  bool round_up;
  bool padding_counts = true;
  std::optional<int64_t> divisor = std::nullopt;
};

// One number stands for all dimensions.
int64_t per_dim(const Dims& values, size_t d) { return values[d % values.size()]; }

int64_t stride_along(const Windows& windows, size_t d) {
  return per_dim(windows.strides.empty() ? windows.sizes : windows.strides, d);
}

Expr share_of(const Expr& count) { return real(1) / cast(count, DType::F32); }

std::vector<Taps> window_taps(IntArrayRef shape, size_t dims, const Windows& windows) {
  check_spatial(shape, dims, "pooling");
  TORCH_CHECK(windows.divisor != 0, "divisor must be not zero");
  std::vector<Taps> all;
  for (size_t d = 0; d < dims; ++d) {
    const auto of = [&](const Dims& values) {
      TORCH_CHECK(values.size() == 1 || values.size() == dims, "pooling takes one number or ", dims, ", not ",
                  IntArrayRef(values));
      return per_dim(values, d);
    };
    const int64_t length = shape[shape.size() - dims + d];
    const int64_t size = of(windows.sizes);
    const int64_t stride = windows.strides.empty() ? size : of(windows.strides);
    const int64_t padding = of(windows.padding);
    const int64_t dilation = of(windows.dilation);
    TORCH_CHECK(size > 0 && stride > 0 && dilation > 0,
                "pooling's kernel size, stride and dilation must be greater than zero");
    TORCH_CHECK(padding >= 0 && padding <= size / 2,
                "pad should be from 0 to half of kernel size, but got pad=", padding, " and kernel_size=", size);
    const int64_t room = length + 2 * padding - dilation * (size - 1) - 1 + (windows.round_up ? stride - 1 : 0);
    TORCH_CHECK(room >= 0, "Output size is too small: a window of ", size, " does not fit an input of shape ", shape);
    // The last window starts inside the input or its left padding.
    Taps& taps = all.emplace_back(
        std::min(room / stride + 1, windows.round_up ? ceil_div(length + padding, stride) : INT64_MAX), size);

    const Expr start = taps.output() * ir::int32(stride) - ir::int32(padding);
    const Expr at = start + taps.tap() * ir::int32(dilation);
    taps.source = where(less(at, ir::int32(length)), at, ir::int32(-1));
    const int64_t margin = windows.padding_counts ? padding : 0;
    taps.weight =
        share_of(minimum(start + ir::int32(size), ir::int32(length + margin)) - maximum(start, ir::int32(-margin)));
    if (windows.divisor) taps.weight = real(d == 0 ? 1 / static_cast<double>(*windows.divisor) : 1);
  }
  return all;
}

std::vector<Taps> adaptive_taps(IntArrayRef shape, size_t dims, IntArrayRef outputs) {
  check_spatial(shape, dims, "adaptive pooling");
  TORCH_CHECK(outputs.size() == dims && std::ranges::min(outputs) >= 0, "output_size must be ", dims,
              " numbers of 0 or more, but got ", outputs);
  std::vector<Taps> all;
  for (size_t d = 0; d < dims; ++d) {
    const int64_t length = shape[shape.size() - dims + d];
    const int64_t parts = std::max<int64_t>(outputs[d], 1);
    Taps& taps = all.emplace_back(outputs[d], ceil_div(length, parts) + (length % parts != 0 ? 1 : 0));
    const auto edge = [&](int64_t beyond) {
      const Expr scaled = cast(taps.output(), DType::I64) * scalar(length, DType::I64) + scalar(beyond, DType::I64);
      return cast(ir::apply(Op::TruncDiv, {scaled, scalar(parts, DType::I64)}), DType::I32);
    };
    const Expr start = edge(0);
    const Expr size = edge(length + parts - 1) - start;
    taps.source = where(less(taps.tap(), size), start + taps.tap(), ir::int32(-1));
    taps.weight = share_of(size);
  }
  return all;
}

// Up to so many taps are terms of one expression, which share their index arithmetic.
constexpr int64_t kMostUnrolledTaps = 9;

// Each combination of one number below each of `counts`.
std::vector<Dims> combinations(const Dims& counts) {
  std::vector<Dims> all(1);
  for (const int64_t count : counts) {
    for (const Dims& outer : std::exchange(all, {})) {
      for (int64_t each = 0; each < count; ++each) all.emplace_back(outer).push_back(each);
    }
  }
  return all;
}

// Sees `table`, which has `count` entries for each step along `dim` of `shape`, at one of them.
Expr entry_along(const Expr& table, IntArrayRef shape, size_t dim, int64_t count, int64_t entry) {
  at::DimVector strides(shape.size(), 0);
  strides[dim] = count;
  return reindex(table, {ir::Layout::strided(shape, strides, entry)});
}

// An element of each plane of a tensor, at coordinates that are negative for none.
struct InPlane {
  InPlane(Call& call, const Tensor& tensor, IntArrayRef shape, const std::vector<Expr>& coordinates) {
    const size_t first = tensor.dim() - coordinates.size();
    at::DimVector strides(tensor.strides().slice(0, first));
    strides.resize(shape.size(), 0);
    Picked picked(call.view(tensor, shape, strides));
    for (size_t d = 0; d < coordinates.size(); ++d) {
      const int64_t size = tensor.sizes()[first + d];
      picked.at(maximum(coordinates[d], ir::int32(0)), size, tensor.strides()[first + d]);
      const Expr inside = less_equal(ir::int32(0), coordinates[d]);
      present = d == 0 ? inside : present & inside;
      place = d == 0 ? coordinates[d] : place * ir::int32(size) + coordinates[d];
    }
    value = widened(picked.elements());
  }

  Expr value;
  Expr present;
  Expr place;
};

// The second output is each maximum's place in its plane: as on the CPU, the first one's, or else the last NaN's.
void max_pool(Call& call, const Tensor& self, std::span<const Taps> taps) {
  const DType dtype = compute_type(dtype_of(self));
  const Tensor& out = call.set_output_like(self, tapped_shape(self.sizes(), taps));
  const Tensor& places = call.set_output(1, out.sizes(), out.strides(), self.options().dtype(at::kLong));
  if (out.numel() == 0) return;
  const size_t first = self.dim() - taps.size();
  Dims counts;
  std::vector<Expr> tables;
  for (const Taps& each : taps) {
    counts.push_back(each.count);
    tables.push_back(call.stored(each.source, each.outputs * each.count));
  }

  // Either each tap is a term, or there is one term, over the outputs and then the taps.
  const bool unrolls = c10::multiply_integers(counts) <= kMostUnrolledTaps;
  at::DimVector shape(out.sizes());
  if (!unrolls) shape.append(counts.begin(), counts.end());
  std::vector<InPlane> terms;
  for (const Dims& tap : combinations(unrolls ? counts : Dims())) {
    std::vector<Expr> sources(taps.size());
    for (size_t d = 0; d < taps.size(); ++d) {
      sources[d] = unrolls ? entry_along(tables[d], shape, first + d, counts[d], tap[d])
                           : taps[d].laid(tables[d], shape, first + d, self.dim() + d);
    }
    terms.emplace_back(call, self, shape, sources);
  }
  const Rows rows(call, {out.numel(), c10::multiply_integers(shape) / out.numel()}, 1);
  const auto fold = [&](Op combine, const Expr& absent, const auto& value_of) {
    Expr total;
    for (const InPlane& term : terms) {
      const Expr own = where(term.present, value_of(term), absent);
      total = total ? ir::apply(combine, {total, own}) : own;
    }
    return unrolls ? total : rows.reduce(combine, total);
  };

  call.write(out, fold(Op::Maximum, identity_of(Op::Maximum, dtype), [](const InPlane& term) { return term.value; }));
  const Expr best = rows.spread(widened(call.read(out)));
  const Expr none = ir::int32(INT32_MAX);
  const Expr found = fold(Op::Minimum, none, [&](const InPlane& term) {
    return where(unary(Op::IsNan, term.value), ~term.place, where(equal(term.value, best), term.place, none));
  });
  const Expr rank = unrolls ? call.stored(found, out.numel()) : found;
  call.write(places, where(equal(rank, none), ir::int32(0), maximum(rank, ~rank)));
}

void check_pool_gradient(const Tensor& gradient, const Tensor& self, const Tensor& places, size_t dims) {
  require_float(self, "max_pool's backward pass");
  check_spatial(self.sizes(), dims, "pooling");
  const size_t first = self.dim() - dims;
  TORCH_CHECK(gradient.sizes() == places.sizes() && gradient.dim() == self.dim() &&
                  gradient.sizes().slice(0, first) == self.sizes().slice(0, first),
              "the gradient's shape ", gradient.sizes(), " does not match the indices' ", places.sizes());
}

void scatter_to_maxima(Call& call, const Tensor& gradient, const Tensor& self, const Tensor& places, size_t dims) {
  check_pool_gradient(gradient, self, places, dims);
  const int64_t first = self.dim() - static_cast<int64_t>(dims);
  const Tensor sums = new_tensor(self.sizes(), {}, at::kFloat, self.device());
  call.write(sums, real(0));
  const Tensor planes = sums.flatten(first);
  const at::DimVector shape = with_size(planes.sizes(), first, c10::multiply_integers(places.sizes().slice(first)));
  pick_each(call, planes, first, shape, call.read(places)).accumulate(call, shape, Op::Add, call.read(gradient));
  call.write(call.set_output_like(self, self.sizes()), call.read(sums));
}

// Where few windows overlap, each input asks those around it whether it was their maximum. That needs no sort.
void max_pool_backward(Call& call, const Tensor& gradient, const Tensor& self, const Tensor& places, size_t dims,
                       const Windows& windows) {
  check_pool_gradient(gradient, self, places, dims);
  const std::vector<Taps> taps = window_taps(self.sizes(), dims, windows);
  const size_t first = self.dim() - dims;
  Dims counts;
  for (size_t d = 0; d < dims; ++d) {
    counts.push_back(ceil_div(per_dim(windows.dilation, d) * (taps[d].count - 1) + 1, stride_along(windows, d)));
  }
  if (c10::multiply_integers(counts) > kMostUnrolledTaps || gradient.numel() == 0) {
    return scatter_to_maxima(call, gradient, self, places, dims);
  }

  std::vector<Expr> tables;
  for (size_t d = 0; d < dims; ++d) {
    const Taps around(self.sizes()[first + d], counts[d]);
    const Expr padded = around.output() + ir::int32(per_dim(windows.padding, d));
    const Expr window = ir::apply(Op::TruncDiv, {padded, ir::int32(stride_along(windows, d))}) - around.tap();
    const Expr exists = less(window, ir::int32(gradient.sizes()[first + d]));
    tables.push_back(call.stored(where(exists, window, ir::int32(-1)), around.outputs * around.count));
  }
  const int64_t area = c10::multiply_integers(self.sizes().slice(first));
  const Expr own = coordinate({self.numel() / area, area}, 1);
  Expr total = real(0);
  for (const Dims& which : combinations(counts)) {
    std::vector<Expr> window(dims);
    for (size_t d = 0; d < dims; ++d) window[d] = entry_along(tables[d], self.sizes(), first + d, counts[d], which[d]);
    const InPlane chosen(call, places, self.sizes(), window);
    const Expr is_maximum = chosen.present & equal(cast(chosen.value, DType::I32), own);
    total = total + where(is_maximum, InPlane(call, gradient, self.sizes(), window).value, real(0));
  }
  call.write(call.set_output_like(self, self.sizes()), total);
}

// The arguments of an average pool, from the kernel's size on.
Windows average_windows(std::span<const c10::IValue> given) {
  return {given[0].toIntVector(), given[1].toIntVector(), given[2].toIntVector(),        {1},
          given[3].toBool(),      given[4].toBool(),      given[5].toOptional<int64_t>()};
}

}  // namespace

void define_pooling_ops(Registry& ops) {
  for (const size_t dims : {2, 3}) {
    const std::string pool = fmt::format("_pool{}d", dims);
    ops.define("avg" + pool, [dims](Call& call, const Tensor& self) {
      resample(call, self, window_taps(self.sizes(), dims, average_windows(call.arguments().subspan(1))));
    });
    ops.define("avg" + pool + "_backward", [dims](Call& call, const Tensor& gradient, const Tensor& self) {
      resample_backward(call, gradient, self.sizes(),
                        window_taps(self.sizes(), dims, average_windows(call.arguments().subspan(2))));
    });
    ops.define("_adaptive_avg" + pool, [dims](Call& call, const Tensor& self, const Dims& outputs) {
      resample(call, self, adaptive_taps(self.sizes(), dims, outputs));
    });
    ops.define("_adaptive_avg" + pool + "_backward", [dims](Call& call, const Tensor& gradient, const Tensor& self) {
      check_spatial(gradient.sizes(), dims, "adaptive pooling");
      resample_backward(call, gradient, self.sizes(),
                        adaptive_taps(self.sizes(), dims, gradient.sizes().slice(gradient.dim() - dims)));
    });

    ops.define("max" + pool + "_with_indices",
               [dims](Call& call, const Tensor& self, const Dims& sizes, const Dims& strides, const Dims& padding,
                      const Dims& dilation, bool round_up) {
                 max_pool(call, self, window_taps(self.sizes(), dims, {sizes, strides, padding, dilation, round_up}));
               });
    ops.define("adaptive_max" + pool, [dims](Call& call, const Tensor& self, const Dims& outputs) {
      max_pool(call, self, adaptive_taps(self.sizes(), dims, outputs));
    });
    ops.define("max" + pool + "_with_indices_backward",
               [dims](Call& call, const Tensor& gradient, const Tensor& self, const Dims& sizes, const Dims& strides,
                      const Dims& padding, const Dims& dilation, bool round_up, const Tensor& places) {
                 max_pool_backward(call, gradient, self, places, dims, {sizes, strides, padding, dilation, round_up});
               });
    ops.define("adaptive_max" + pool + "_backward",
               [dims](Call& call, const Tensor& gradient, const Tensor& self, const Tensor& places) {
                 scatter_to_maxima(call, gradient, self, places, dims);
               });
  }
}

}  // namespace torchwick::backend
