#include <ATen/ExpandUtils.h>

#include <limits>
#include <numbers>
#include <utility>

#include "torch/capture/trace.h"
#include "torch/device/generator.h"
#include "torch/errors.h"
#include "torch/ops/decoding.h"
#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;
using ir::Expr;
using ir::Op;
using OptionalGenerator = std::optional<at::Generator>;

Expr long_number(uint64_t value) { return ir::constant(static_cast<int64_t>(value), DType::I64); }

// The seed and the first counter. A compiled graph reads them from memory, since it draws anew on each run.
std::pair<Expr, Expr> next_stream(const Tensor& like, const OptionalGenerator& generator) {
  Trace* trace = Trace::active();
  if (trace == nullptr || trace->captures() || (generator && generator->defined())) {
    const RandomStream stream = reserve_random(generator, like.device(), like.numel());
    return {long_number(stream.seed), long_number(stream.offset)};
  }
  Draws& draws = trace->draws();
  if (!draws.stream.defined()) draws.stream = new_tensor({2}, {}, at::kLong, like.device());
  const auto field = [&](int64_t which) { return Recorder().read(draws.stream[which], {like.numel()}); };
  return {field(0), field(1) + long_number(std::exchange(draws.count, draws.count + like.numel()))};
}

// 64 bits for each element of `like`.
Expr random_bits(const Tensor& like, const OptionalGenerator& generator) {
  const auto [seed, first] = next_stream(like, generator);
  return ir::apply(Op::Random, {seed, first + cast(coordinate({like.numel()}, 0), DType::I64)});
}

// In [0, 1), from the low `digits` bits.
Expr unit(const Expr& bits, int digits = 24) {
  return cast(cast(bits, DType::I32) & ir::int32((1 << digits) - 1), DType::F32) * real(std::ldexp(1.0, -digits));
}

// Never zero, since samplers divide by it.
Expr exponential(const Expr& bits) { return -unary(Op::Log, unit(bits, 23) + real(0x1p-24)); }

// The largest integer below which `self` holds them all.
int64_t largest_exact(const Tensor& self) {
  switch (dtype_of(self)) {
    case DType::F32: return 1 << 24;
    case DType::F16: return 1 << 11;
    case DType::BF16: return 1 << 8;
    case DType::Bool: return 1;
    case DType::U8: return 255;
    default: return static_cast<int64_t>((uint64_t{1} << (8 * self.itemsize() - 1)) - 1);
  }
}

void uniform(Call& call, const Tensor& self, double from, double to, const OptionalGenerator& generator) {
  require_float(self, "uniform_");
  TORCH_CHECK(from <= to, "uniform_ expects to return a [from, to) range, but found from=", from, " > to=", to);
  // Rounding must not reach the upper bound.
  const Expr value = cast(real(from) + unit(random_bits(self, generator)) * real(to - from), dtype_of(self));
  call.write(self, where(equal(value, scalar(to, value->dtype)), scalar(from, value->dtype), value));
}

Expr gaussian(const Tensor& like, double mean, double deviation, const OptionalGenerator& generator) {
  const Expr bits = random_bits(like, generator);
  const Expr turn = unit(ir::apply(Op::ShiftRight, {bits, long_number(32)})) * real(2 * std::numbers::pi);
  return real(mean) + real(deviation) * unary(Op::Sqrt, real(2) * exponential(bits)) * unary(Op::Cos, turn);
}

void normal(Call& call, const Tensor& self, double mean, double deviation, const OptionalGenerator& generator) {
  require_float(self, "normal_");
  TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
  call.write(self, gaussian(self, mean, deviation, generator));
}

// The mean, the deviation or both are tensors.
void normal_around(Call& call) {
  const c10::IValue& mean = call.argument(0);
  const c10::IValue& deviation = call.argument(1);
  const Tensor& first = (mean.isTensor() ? mean : deviation).toTensor();
  const Tensor& last = (deviation.isTensor() ? deviation : mean).toTensor();
  require_float(first, "normal");
  TORCH_CHECK(deviation.isTensor() ? last.ge(0).all().is_nonzero() : deviation.toDouble() >= 0,
              "normal expects all elements of std >= 0.0");
  const Tensor& out = call.set_output(at::infer_size_dimvector(first.sizes(), last.sizes()), first.options());
  const Operands x(call, out.scalar_type());
  x.write(x[0] + x[1] * gaussian(out, 0, 1, call.argument(2).toOptional<at::Generator>()));
}

void bernoulli_each(Call& call, const Tensor& self, const Tensor& p, const OptionalGenerator& generator) {
  const Expr place = call.read(self);
  const Expr chance = cast(call.read(p, self.sizes()), DType::F32);
  const Expr sound = ir::apply(Op::Require, {less_equal(real(0), chance) & less_equal(chance, real(1)),
                                             ir::int32(static_cast<int>(ir::Fault::BadProbabilities))});
  call.store(place, sound & less(unit(random_bits(self, generator)), chance));
}

// 64-bit keys all but never tie, so every order is as likely.
void permutation(Call& call, int64_t count, const OptionalGenerator& generator) {
  TORCH_CHECK(count >= 0, "n must be non-negative, got ", count);
  TORCH_CHECK(count - 1 <= largest_exact(call.output()), "n is too large for ", call.output().scalar_type());
  const Tensor& out = call.set_output({count}, call.output().options());
  if (count == 0) return;
  call.write(out, sorted_columns(call, Rows(call, {count}, 0), call.stored(random_bits(out, generator), count), false));
}

void define_distributions(Registry& ops) {
  for (const char* name : {"normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"}) {
    ops.define_boxed(name, &normal_around);
  }
  ops.define("log_normal_",
             [](Call& call, const Tensor& self, double mean, double deviation, const OptionalGenerator& generator) {
               require_float(self, "log_normal_");
               TORCH_CHECK(deviation > 0, "log_normal_ expects std > 0.0, but found std=", deviation);
               call.write(self, unary(Op::Exp, gaussian(self, mean, deviation, generator)));
             });
  ops.define(
      "cauchy_", [](Call& call, const Tensor& self, double median, double width, const OptionalGenerator& generator) {
        require_float(self, "cauchy_");
        TORCH_CHECK(width > 0, "cauchy_ expects sigma > 0.0, but found sigma=", width);
        const Expr angle = (unit(random_bits(self, generator), 23) - real(0.5 - 0x1p-24)) * real(std::numbers::pi);
        call.write(self, real(median) + real(width) * unary(Op::Sin, angle) / unary(Op::Cos, angle));
      });
  ops.define("geometric_", [](Call& call, const Tensor& self, double p, const OptionalGenerator& generator) {
    TORCH_CHECK(p > 0 && p < 1, "geometric_ expects p to be in (0, 1), but got p=", p);
    const Expr place = call.read(self);
    call.store(place, unary(Op::Ceil, exponential(random_bits(self, generator)) / real(-std::log1p(-p))));
  });
  ops.define("bernoulli_.Tensor", &bernoulli_each);
  ops.define("randperm.generator_out", &permutation);
}

void integers(Call& call, const Tensor& self, int64_t from, std::optional<int64_t> to,
              const OptionalGenerator& generator) {
  const int64_t last = to ? *to - 1 : largest_exact(self);
  TORCH_CHECK(from <= last, "random_ expects 'from' to be less than 'to', but got from=", from, " >= to=", last + 1);
  TORCH_CHECK(self.is_floating_point() || last <= largest_exact(self), "to - 1 is out of bounds for ",
              self.scalar_type());
  const uint64_t count = static_cast<uint64_t>(last) - static_cast<uint64_t>(from) + 1;
  const Expr bits = random_bits(self, generator);
  constexpr uint64_t kLargest = std::numeric_limits<int64_t>::max();
  if ((count & (count - 1)) == 0) return call.write(self, long_number(from) + (bits & long_number(count - 1)));
  // A range past 63 bits is most of all the values: those outside it wrap around.
  const Expr inside = count <= kLargest ? ir::apply(Op::Remainder, {bits & long_number(kLargest), long_number(count)})
                                        : where(less(bits, long_number(0)) & less_equal(long_number(count), bits),
                                                bits - long_number(count), bits);
  call.write(self, long_number(from) + inside);
}

// The largest of weight / exponential noise is a draw from the weights; the k largest are k draws without replacement.
void multinomial(Call& call, const Tensor& self, int64_t samples, bool replacement,
                 const OptionalGenerator& generator) {
  TORCH_CHECK(self.dim() == 1 || self.dim() == 2, "prob_dist must be 1 or 2 dim");
  TORCH_CHECK(self.is_floating_point(),
              "multinomial only supports floating-point dtypes for input, got: ", self.scalar_type());
  TORCH_CHECK(samples > 0, "cannot sample n_sample <= 0 samples");
  TORCH_CHECK(self.size(-1) > 0 && (replacement || samples <= self.size(-1)),
              "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  at::DimVector shape(self.sizes());
  shape.back() = samples;
  const Tensor& out = call.set_output(shape, self.options().dtype(at::kLong));

  at::DimVector draws = shape;
  draws.back() = replacement ? samples : 1;
  draws.push_back(self.size(-1));
  const Tensor weights = self.unsqueeze(-2).expand(draws);
  const Rows rows(call, draws, -1);
  const Expr weight = widened(rows.read(weights));
  const Expr sound = less_equal(real(0), weight) & less(weight, real(std::numeric_limits<double>::infinity()));
  const Expr fault = ir::int32(static_cast<int>(ir::Fault::BadProbabilities));
  const Expr score =
      where(ir::apply(Op::Require, {sound, fault}), weight, real(0)) / exponential(random_bits(weights, generator));

  const Tensor scores = new_tensor(draws, {}, at::kFloat, self.device());
  call.write(scores, score);
  const Expr best = rows.reduce(Op::Maximum, call.read(scores));
  const Expr any_weight = ir::apply(Op::Require, {less(real(0), best), fault});
  if (replacement || samples == 1) {
    return call.write(out, where(any_weight, find_column(rows, call.read(scores), best), ir::int32(0)));
  }
  call.write(scores, where(rows.spread(any_weight), call.read(scores), real(0)));
  call.run();
  out.copy_(std::get<1>(scores.squeeze(-2).topk(samples)));
}

}  // namespace

Tensor gumbel_noise(const Tensor& seeds, const Tensor& counters, const std::vector<int64_t>& sizes) {
  Recorder recorder;
  const Expr counter = recorder.read(counters, sizes) + cast(coordinate(sizes, 1), DType::I64);
  const Expr bits = ir::apply(Op::Random, {recorder.read(seeds, sizes), counter});
  Tensor out = new_tensor(sizes, {}, at::kFloat, seeds.device());
  recorder.write(out, real(0) - unary(Op::Log, exponential(bits)));
  recorder.run();
  return out;
}

void define_random_ops(Registry& ops) {
  define_distributions(ops);
  ops.define("uniform_", &uniform);
  ops.define("normal_", &normal);
  ops.define("exponential_", [](Call& call, const Tensor& self, double rate, const OptionalGenerator& generator) {
    require_float(self, "exponential_");
    TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
    call.write(self, exponential(random_bits(self, generator)) / real(rate));
  });
  ops.define("bernoulli_.float", [](Call& call, const Tensor& self, double p, const OptionalGenerator& generator) {
    TORCH_CHECK(p >= 0 && p <= 1, "bernoulli_ expects p to be in [0, 1], but got p=", p);
    const Expr place = call.read(self);
    call.store(place, less(unit(random_bits(self, generator)), real(p)));
  });
  ops.define("native_dropout", [](Call& call, const Tensor& self, double p, std::optional<bool> training) {
    require_float(self, "dropout");
    const double chance = training.value_or(true) ? p : 0;
    const Tensor& mask = call.set_output(1, self.sizes(), {}, self.options().dtype(at::kBool));
    call.write(mask, less_equal(real(chance), unit(random_bits(self, std::nullopt))));
    const Expr scale = cast(call.read(mask), DType::F32) * real(chance < 1 ? 1 / (1 - chance) : 0);
    call.write(call.set_output(self.sizes(), self.options()), widened(call.read(self)) * scale);
  });
  ops.define("native_dropout_backward", [](Call& call, const Tensor& gradient, const Tensor& mask, double scale) {
    if (!gradient.is_floating_point()) fail<Unsupported>("for integer tensors");
    const Expr kept = cast(call.read(mask, gradient.sizes()), DType::F32);
    call.write(call.set_output(gradient.sizes(), gradient.options()),
               cast(call.read(gradient), DType::F32) * kept * real(scale));
  });
  ops.define("random_.from", &integers);
  ops.define("random_.to", [](Call& call, const Tensor& self, int64_t to, const OptionalGenerator& generator) {
    integers(call, self, 0, to, generator);
  });
  ops.define("random_", [](Call& call, const Tensor& self, const OptionalGenerator& generator) {
    integers(call, self, 0, std::nullopt, generator);
  });
  ops.define("multinomial", &multinomial);
}

}  // namespace torchwick::backend
