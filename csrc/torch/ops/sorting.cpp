#include <ATen/ops/sort_meta.h>
#include <ATen/ops/topk_meta.h>

#include "torch/ops/pointwise.h"
#include "torch/ops/rows.h"

namespace torchwick::backend {
namespace {

using namespace at::meta;
using at::Tensor;
using ir::DType;
using ir::Expr;

// For each place in the sorted rows, the column that it came from.
Expr sorted_columns(Call& call, const Rows& rows, const Expr& value, bool descending) {
  Expr keys = value->dtype == DType::I64 ? value : unary(ir::Op::OrderKey, value);
  if (descending) keys = ~keys;
  Expr columns = rows.column();
  const int64_t count = rows.count() * rows.length();
  const ir::Layout row_starts({{rows.count(), rows.length()}, {rows.length(), 0}});

  for (int64_t run = 1; run < rows.length(); run *= 2) {
    ir::Node pass{
        .family = ir::Family::Merge, .dims = {rows.count(), rows.length()}, .inputs = {keys}, .run_length = run};
    for (Expr* moved : {&keys, &columns}) {
      const Expr merged = call.temporary((*moved)->dtype, count);
      const Expr place = ir::load(merged->buffer, merged->dtype, row_starts);
      pass.stores.push_back(
          {offset_by(place, ir::result(0, DType::I32), 1, rows.length() - 1), std::exchange(*moved, merged)});
    }
    call.add(std::move(pass));
  }
  return columns;
}

// Writes the first values and indices of each sorted row, as many as the outputs hold.
void write_sorted(Call& call, const Tensor& self, int64_t dim, bool descending) {
  if (call.output().numel() == 0) return;
  const Rows rows(call, self.sizes(), dim);
  const int64_t kept = call.output().numel() / rows.count();
  const Expr columns = reindex(sorted_columns(call, rows, rows.read(self), descending),
                               {ir::narrowing(rows.count(), rows.length(), 1, 0, kept)});

  const Expr row_starts = reindex(rows.read(self), {ir::Layout({{rows.count(), rows.length()}, {kept, 0}})});
  const int64_t stride = self.dim() > 0 ? self.stride(dim) : 0;
  const Expr values =
      offset_by(row_starts, columns * ir::int32(stride), std::max<int64_t>(stride, 1), stride * (rows.length() - 1));
  call.store(rows.read(call.output(0)), values);
  call.store(rows.read(call.output(1)), columns);
}

}  // namespace

void define_sorting_ops(Registry& ops) {
  ops.define("sort.stable",
             [](Call& call, const Tensor& self, std::optional<bool> stable, int64_t dim, bool descending) {
               check<structured_sort_stable>(call, self, stable, dim, descending);
               write_sorted(call, self, dim, descending);
             });
  ops.define("topk", [](Call& call, const Tensor& self, int64_t k, int64_t dim, bool largest, bool sorted) {
    check<structured_topk>(call, self, k, dim, largest, sorted);
    write_sorted(call, self, dim, largest);
  });
}

}  // namespace torchwick::backend
