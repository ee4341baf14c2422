#include "kernels/attention/strided.h"

#include <optional>
#include <vector>

#include "kernels/codegen/expr_writer.h"

namespace torchwick::kernels {
namespace {

// The one layout by which all of the operand is loaded, in whole packets.
std::optional<ir::Layout> only_layout(const ir::Expr& operand, int packet) {
  std::optional<ir::Layout> found;
  const bool has_other = contains(operand, [&](const ir::Term& term) {
    if (term.index.empty()) return false;
    if (!found) found = term.index[0];
    return !term.is_direct_load() || term.index != ir::IndexMap{*found} || (packet > 1 && !is_packed(term, packet));
  });
  return has_other ? std::nullopt : found;
}

}  // namespace

Strided as_strided(const ir::Expr& operand, int64_t lines, int64_t steps, int64_t inner, int packet) {
  const ir::Layout firsts({{lines, steps * inner}});
  Strided as_it_is{operand, ir::position(firsts), inner};
  const std::optional<ir::Layout> layout = only_layout(operand, packet);
  const std::optional<ir::Layout> starts = layout ? firsts.then(*layout) : std::nullopt;
  if (!layout || !starts) return as_it_is;

  const int64_t stride = ir::position_of(inner, {*layout}) - layout->offset();
  std::vector<ir::Axis> axes = starts->axes();
  axes.insert(axes.end(), {{steps, stride}, {inner, 1}});
  if (ir::Layout(axes, layout->offset()) != *layout) return as_it_is;
  const auto span = ir::Layout::contiguous(layout->last_position() + 1 - layout->offset(), layout->offset());
  const auto flatten = [&](const ir::Expr& term) {
    return term->is_load() ? ir::load(term->buffer, term->dtype, span) : term;
  };
  return {rewrite(operand, flatten), ir::position(ir::Layout(starts->axes())), stride};
}

void add_strided_mask(Hooks& hooks, const ir::Node& attention) {
  using namespace ir::attention;
  const auto& dims = attention.dims;
  const Strided mask = as_strided(attention.inputs[kMask] ? attention.inputs[kMask] : ir::constant(0.0F),
                                  dims[kBatch] * dims[kHeads] * dims[kGroup] * dims[kQueries], dims[kKeys], 1, 1);
  hooks.add_value("mask", mask.flat);
  hooks.add_value("mask_start", mask.starts);
  hooks.add_parameter("mask_stride", mask.stride);
}

}  // namespace torchwick::kernels
