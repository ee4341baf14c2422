#include <algorithm>
#include <utility>

#include "compiler/legality.h"
#include "compiler/passes.h"

namespace torchwick::compiler {
namespace {

using ir::Budget;
using ir::Expr;
using ir::Family;
using ir::Term;

// The tiled attention kernels load their queries again for each tile of keys.
Budget budget_of_input(const ir::Node& node, size_t input, const Target& target) {
  const bool is_query = node.family == Family::Attention && input == ir::attention::kQuery;
  return is_query && kernels::runs_as_tiles(node, target) ? Budget::View : node.input_rule(input).budget;
}

bool is_view(const Expr& expr) {
  if (expr->is(ir::Op::Cast)) return is_view(expr->args[0]);
  if (!expr->is_direct_load() || expr->index.size() > 1 || !is_float(expr->dtype)) return false;
  return expr->index[0].axes().empty() || expr->index[0].axes().back().stride == 1;
}

// No dearer than reading it back from memory.
bool is_cheap(const Expr& expr) {
  int loads = 0;
  const bool costly = contains(expr, [&](const Term& term) {
    loads += term.is_load() ? 1 : 0;
    return term.kind == Term::Kind::Concat || (term.kind == Term::Kind::Apply && !info(term.op).cheap);
  });
  return !costly && loads <= 1 && tree_size(expr) <= 12;
}

class Inliner {
 public:
  Inliner(Dataflow& flow, const Target& target, size_t reader) : flow_(flow), target_(target), reader_(reader) {}

  // Inlines the loads of one buffer where it can; returns whether anything changed.
  bool inline_buffer(ir::BufferId buffer) {
    if (flow_.writers(buffer).size() != 1) return false;
    const size_t writer = flow_.writers(buffer)[0];
    if (flow_.node(writer).family != Family::Map || !flow_.inputs_hold(writer, reader_)) return false;
    const bool cheap = is_cheap(flow_.node(writer).stores[0].value);
    if (!cheap && !flow_.is_private(buffer, reader_)) return false;

    ir::Node node = flow_.node(reader_);
    bool changed = false;
    bool left_behind = false;
    node.for_each_expr([&](Expr& expr) {
      const auto input = std::ranges::find_if(node.inputs, [&](const Expr& other) { return &other == &expr; });
      const Budget budget =
          input == node.inputs.end() ? Budget::Any : budget_of_input(node, input - node.inputs.begin(), target_);
      expr = rewrite(expr, [&](const Expr& term) {
        if (!term->is_load() || term->buffer != buffer) return term;
        const Expr value = inlined(*term, budget, cheap);
        (value ? changed : left_behind) = true;
        return value ? value : term;
      });
    });
    if (!changed || (left_behind && !cheap) || !fits_one_dispatch(node, flow_.graph(), target_.capabilities))
      return false;
    flow_.replace(reader_, std::move(node));
    flow_.remove_if_unused(writer);
    return true;
  }

 private:
  Expr inlined(const Term& load, Budget budget, bool cheap) const {
    const std::optional<Definition> definition = flow_.definition(load, reader_);
    if (!definition) return {};
    const ir::Store& store = flow_.store(*definition);
    // A broadcast would compute each element many times.
    const bool repeats = load.count() > store.place->count() && !is_small_table(store);
    if (!cheap && budget < (repeats ? Budget::Repeated : Budget::Any)) return {};
    // Comparing all pairs of keys reads each of them once for every other.
    const bool all_pairs = flow_.node(reader_).family == Family::Reduce && load.count() >= 16 * store.place->count();
    if (all_pairs && tree_size(store.value) > 4) return {};
    if (budget == Budget::View && narrows_its_own_input(*definition)) return {};
    Expr value = reindex(store.value, definition->order);
    return budget != Budget::View || is_view(value) ? value : Expr();
  }

  // A little arithmetic on a few weights, such as each head's decay. In a step, repeating it costs less than a
  // dispatch.
  bool is_small_table(const ir::Store& store) const {
    const auto is_computed = [&](const Term& term) { return term.is_load() && !flow_.writers(term.buffer).empty(); };
    return target_.options.exact_shapes && store.place->count() <= 256 && tree_size(store.value) <= 6 &&
           !contains(store.value, is_computed);
  }

  // Such a cast is better moved into what computes its input, which then stores half as much.
  bool narrows_its_own_input(const Definition& definition) const {
    const Expr& value = flow_.store(definition).value;
    if (!value->is(ir::Op::Cast) || !value->args[0]->is_load()) return false;
    const Term& input = *value->args[0];
    return size_of(value->dtype) < size_of(input.dtype) && flow_.is_private(input.buffer, definition.node);
  }

  Dataflow& flow_;
  const Target& target_;
  size_t reader_;
};

}  // namespace

// From the end, so that a value with several readers is inlined once those readers have become one.
void inline_maps(Dataflow& flow, const Target& target) {
  for (size_t reader = flow.size(); reader-- > 0;) {
    Inliner inliner(flow, target, reader);
    for (bool changed = true; changed;) {
      changed = false;
      for (const ir::BufferId buffer : flow.node(reader).reads()) changed |= inliner.inline_buffer(buffer);
    }
  }
}

}  // namespace torchwick::compiler
