#include <ATen/ops/cumprod_meta.h>
#include <ATen/ops/cumsum_meta.h>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::Expr;
using ir::Op;

// One workgroup scans a row, so longer rows than this are cut into chunks that each get one.
constexpr int64_t kLongestWholeRow = int64_t{1} << 20;
constexpr int64_t kChunk = 4096;

// `before`, if there is one, is folded into every running value.
void scan_into(Call& call, const Expr& place, Op combine, const Expr& value, int64_t rows, int64_t length,
               const Expr& before = {}) {
  const Expr running = ir::result(0, place->dtype);
  call.add({.family = ir::Family::Scan,
            .dims = {rows, length},
            .inputs = {value},
            .stores = {{place, before ? ir::apply(combine, {before, running}) : running}},
            .combine = combine});
}

// Folds each chunk, scans those totals, and then scans each chunk from the total of the chunks before it.
void scan_in_chunks(Call& call, const Expr& place, Op combine, const Expr& value, int64_t rows, int64_t length) {
  const auto columns = [rows](const Expr& table, int64_t width, int64_t start, int64_t count) {
    return reindex(table, {ir::narrowing(rows, width, 1, start, count)});
  };
  const int64_t chunks = length / kChunk;
  const int64_t whole = chunks * kChunk;
  const Expr totals = call.reduce(combine, columns(value, length, 0, whole), rows * chunks, kChunk);
  const Expr before = call.temporary(place->dtype, rows * (chunks + 1));
  call.store(columns(before, chunks + 1, 0, 1), identity_of(combine, place->dtype));
  scan_into(call, columns(before, chunks + 1, 1, chunks), combine, totals, rows, chunks);

  const auto scan_part = [&](int64_t first_chunk, int64_t count, int64_t each) {
    const int64_t start = first_chunk * kChunk;
    scan_into(call, columns(place, length, start, count * each), combine, columns(value, length, start, count * each),
              rows * count, each,
              reindex(columns(before, chunks + 1, first_chunk, count), {ir::repeating(rows * count, each, 1)}));
  };
  scan_part(0, chunks, kChunk);
  if (whole < length) scan_part(chunks, 1, length - whole);
}

template <class Meta>
void define_scan(Registry& ops, const std::string& name, Op combine) {
  ops.define(name, [combine](Call& call, const Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype) {
    check<Meta>(call, self, dim, dtype);
    const Rows rows(call, self.sizes(), dim);
    call.store(rows.read(call.output()), rows.scan(combine, cast(rows.read(self), dtype_of(call.output()))));
  });
}

// As on the CPU, the last of equal values or of NaNs is the one that counts.
void define_running_extreme(Registry& ops, const std::string& name, Op combine) {
  ops.define(name, [combine](Call& call, const Tensor& self, const Tensor& values, const Tensor& indices, int64_t dim) {
    const Rows rows(call, self.sizes(), dim);
    const Expr value = widened(rows.read(self));
    const Expr running = rows.scan(combine, value);
    const Expr leads = equal(value, running) | unary(Op::IsNan, value);
    call.store(rows.read(indices), rows.scan(Op::Maximum, where(leads, rows.column(), ir::int32(0))));
    call.store(rows.read(values), running);
  });
}

void running_log_sum_exp(Call& call, const Tensor& self, int64_t dim) {
  require_float(self, "logcumsumexp");
  const Rows rows(call, self.sizes(), dim);
  Expr running = call.stored(widened(rows.read(self)), self.numel());
  for (int64_t distance = 1; self.numel() > 0 && distance < rows.length(); distance *= 2) {
    const Expr before = rows.column() - ir::int32(distance);
    const Expr earlier = at_places(running, rows.count(), maximum(before, ir::int32(0)), rows.length());
    running = call.stored(where(less(before, ir::int32(0)), running, log_add_exp(earlier, running)), self.numel());
  }
  call.store(rows.read(call.set_output(self.sizes(), self.options())), running);
}

}  // namespace

Expr Rows::scan(Op combine, const Expr& value) const {
  Expr running = call_.temporary(compute_type(value->dtype), count_ * length_);
  if (length_ > kLongestWholeRow && count_ > 0) {
    scan_in_chunks(call_, running, combine, value, count_, length_);
  } else {
    scan_into(call_, running, combine, value, count_, length_);
  }
  return running;
}

void define_scan_ops(Registry& ops) {
  define_scan<structured_cumsum>(ops, "cumsum", Op::Add);
  define_scan<structured_cumprod>(ops, "cumprod", Op::Mul);
  define_running_extreme(ops, "_cummax_helper", Op::Maximum);
  define_running_extreme(ops, "_cummin_helper", Op::Minimum);
  ops.define("_logcumsumexp", &running_log_sum_exp);
}

}  // namespace torchwick::backend
