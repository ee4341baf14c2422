#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "torch/errors.h"
#include "torch/ops/complex/numbers.h"
#include "torch/ops/picked.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::int32;
using ir::Layout;
using ir::Op;

constexpr int64_t kUsualRadix = 8;
// A pass costs its radix for each number. Past this, the three transforms of a convolution cost less.
constexpr int64_t kLargestRadix = 127;
constexpr int64_t kLongestTransform = int64_t{1} << 22;
// A longer pass computes its factors as it goes, since they would take more memory than the data.
constexpr int64_t kLongestTable = int64_t{1} << 16;

// Empty if `length` has a prime factor that is too large.
std::optional<Dims> radices_of(int64_t length) {
  Dims radices;
  while (length > 1) {
    int64_t radix = kUsualRadix;
    while (length % radix != 0) --radix;
    if (radix == 1) {
      radix = kUsualRadix;
      while (length % radix != 0 && radix <= kLargestRadix) ++radix;
    }
    if (radix > kLargestRadix) return std::nullopt;
    radices.push_back(radix);
    length /= radix;
  }
  return radices;
}

// Discrete Fourier transforms of rows. Data is over (rows, length, 2).
class Fourier {
 public:
  Fourier(Call& call, int64_t rows, int64_t length) : call_(call), rows_(rows), length_(length) {}

  // `sign` is that of the exponent.
  Expr transform(Expr data, int sign) const {
    const std::optional<Dims> radices = radices_of(length_);
    if (!radices) return as_convolution(from_pairs(data, count()), sign);
    int64_t done = 1;
    for (const int64_t radix : *radices) {
      data = pass(data, done, radix, sign);
      done *= radix;
    }
    return data;
  }

 private:
  int64_t count() const { return rows_ * length_; }

  // Stockham's pass: it joins `radix` interleaved transforms of length `done`, and needs no reordering. Each part of a
  // result is a real sum over both parts of its terms.
  Expr pass(const Expr& data, int64_t done, int64_t radix, int sign) const {
    const int64_t joined = done * radix;
    const int64_t groups = length_ / joined;
    const std::array shape = {joined, int64_t{2}, radix, int64_t{2}};
    // The factor is the cosine of a count of quarter steps, folded into the range where the sine is most exact.
    const Expr steps = coordinate(shape, 0) * coordinate(shape, 2) * int32(4 * int64_t{sign}) +
                       (coordinate(shape, 3) - coordinate(shape, 1)) * int32(joined);
    const Expr folded = unary(Op::Abs, ir::apply(Op::Remainder, {steps, int32(4 * joined)}) - int32(2 * joined));
    Expr factors = unary(
        Op::Sin, cast(folded - int32(joined), DType::F32) * real(std::numbers::pi / static_cast<double>(2 * joined)));
    if (joined <= kLongestTable) factors = call_.stored(factors, 4 * joined * radix);
    const Layout terms(
        {{rows_, 2 * length_}, {groups, 2 * done}, {radix, 0}, {done, 2}, {2, 0}, {radix, 2 * groups * done}, {2, 1}});
    return call_.reduce(
        Op::Add, reindex(data, {terms}) * reindex(factors, {ir::repeating(1, rows_ * groups, 4 * joined * radix)}),
        2 * count(), 2 * radix);
  }

  // exp(sign * pi i k^2 / length)
  Complex chirp(const Expr& k, int sign) const {
    const Expr wide = cast(k, DType::I64);
    const Expr steps = ir::apply(
        Op::Remainder, {wide * wide + ir::constant(length_, DType::I64), ir::constant(2 * length_, DType::I64)});
    return turn(cast(cast(steps, DType::I32) - int32(length_), DType::F32) *
                real(sign * std::numbers::pi / static_cast<double>(length_)));
  }

  // Bluestein's algorithm, with transforms whose length is a power of two.
  Expr as_convolution(const Complex& data, int sign) const {
    const auto padded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length_ - 1)));
    const Fourier wide(call_, rows_, padded);
    const Layout start = ir::narrowing(rows_, padded, 2, 0, length_);
    const Complex turns =
        from_pairs(call_.stored(to_pairs(chirp(coordinate({length_}, 0), sign), length_), 2 * length_), length_)
            .at(ir::repeating(1, rows_, length_));

    const Expr signal = call_.stored(real(0), 2 * wide.count());
    call_.store(reindex(signal, {start}), to_pairs(data * turns, count()));
    const Expr distance = minimum(coordinate({padded}, 0), int32(padded) - coordinate({padded}, 0));
    const Expr weight = where(less(distance, int32(length_)), real(1 / static_cast<double>(padded)), real(0));
    const Expr filter = Fourier(call_, 1, padded)
                            .transform(call_.stored(to_pairs(chirp(distance, -sign) * weight, padded), 2 * padded), -1);

    const Complex product = from_pairs(wide.transform(signal, -1), wide.count()) *
                            from_pairs(filter, padded).at(ir::repeating(1, rows_, padded));
    const Expr convolved = wide.transform(call_.stored(to_pairs(product, wide.count()), 2 * wide.count()), 1);
    return to_pairs(from_pairs(reindex(convolved, {start}), count()) * turns, count());
  }

  Call& call_;
  int64_t rows_;
  int64_t length_;
};

// A real signal's spectrum, from its first half.
Complex mirrored(Call& call, const Complex& half, int64_t rows, int64_t given, int64_t length) {
  const Expr table = call.stored(to_pairs(half, rows * given), 2 * rows * given);
  const Expr column = coordinate({rows, length}, 1);
  const Expr source = minimum(column, int32(length) - column) * int32(2);
  const Expr im = at_places(table, rows, source + int32(1), length);
  return {at_places(table, rows, source, length), where(less(int32(length / 2), column), -im, im)};
}

// Transforms of `length` along `dim`. A shorter `input` is half a spectrum, and a shorter `output` gets the first half.
void transform_along(Call& call, const Tensor& input, const Tensor& output, int64_t dim, int64_t length, int sign,
                     int64_t normalization) {
  if (length > kLongestTransform) fail<Unsupported>("for transforms of over {} points", kLongestTransform);
  const Tensor from = input.movedim(dim, -1);
  const int64_t rows = from.numel() / from.size(-1);
  Complex data = read_complex(call, from, from.sizes());
  if (!output.is_complex()) data = mirrored(call, data, rows, from.size(-1), length);
  const Expr result =
      Fourier(call, rows, length).transform(call.stored(to_pairs(data, rows * length), 2 * rows * length), sign);
  // torch's numbers for it are 0 for none, 1 for the root of the length, and 2 for the length.
  const Expr scale = real(std::pow(static_cast<double>(length), -0.5 * static_cast<double>(normalization)));
  write_complex(call, output.movedim(dim, -1),
                from_pairs(result, rows * length).at(ir::narrowing(rows, length, 1, 0, output.size(dim))) * scale);
}

// Sets the output, which has `size` along the last of `dims`. A real signal is transformed along that one first, and
// comes back along it last.
void transform(Call& call, const Tensor& self, Dims dims, int64_t normalization, int sign, int64_t size,
               at::ScalarType dtype) {
  if (self.scalar_type() != at::kFloat && self.scalar_type() != at::kComplexFloat)
    fail<Unsupported>("for {} tensors", c10::toString(self.scalar_type()));
  const Tensor& out =
      call.set_output(dims.empty() ? at::DimVector(self.sizes()) : with_size(self.sizes(), dims.back(), size),
                      self.options().dtype(dtype));
  if (out.numel() == 0) return;
  if (dims.empty()) return write_complex(call, out, read_complex(call, self, self.sizes()));
  if (!self.is_complex()) std::ranges::reverse(dims);
  Tensor current = self;
  for (const int64_t& dim : dims) {
    const Tensor next = &dim == &dims.back()
                            ? out
                            : new_tensor((out.is_complex() ? out : self).sizes(), {}, at::kComplexFloat, out.device());
    transform_along(call, current, next, dim, (next.is_complex() ? current : next).size(dim), sign, normalization);
    current = next;
  }
}

}  // namespace

void define_fft_ops(Registry& ops) {
  ops.define("_fft_c2c", [](Call& call, const Tensor& self, const Dims& dims, int64_t normalization, bool forward) {
    transform(call, self, dims, normalization, forward ? -1 : 1, dims.empty() ? 0 : self.size(dims.back()),
              at::kComplexFloat);
  });
  ops.define("_fft_r2c", [](Call& call, const Tensor& self, const Dims& dims, int64_t normalization, bool one_sided) {
    const int64_t length = self.size(dims.at(dims.size() - 1));
    transform(call, self, dims, normalization, -1, one_sided ? length / 2 + 1 : length, at::kComplexFloat);
  });
  ops.define("_fft_c2r", [](Call& call, const Tensor& self, const Dims& dims, int64_t normalization, int64_t length) {
    TORCH_CHECK(length > 0 && self.size(dims.at(dims.size() - 1)) > length / 2, "a spectrum of shape ", self.sizes(),
                " cannot give ", length, " points");
    transform(call, self, dims, normalization, 1, length, at::kFloat);
  });
}

}  // namespace torchwick::backend
