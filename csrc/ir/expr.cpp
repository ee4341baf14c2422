#include "ir/expr.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace torchwick::ir {
namespace {

using Kind = Term::Kind;

// Expressions have tens of terms, for which a list is faster than a hash table.
class Rebuilt {
 public:
  template <class Make>
  Expr find_or_make(const Expr& old, Make&& make) {
    for (const auto& [term, rebuilt] : done_) {
      if (term == old.get()) return rebuilt;
    }
    Expr rebuilt = make();
    done_.emplace_back(old.get(), rebuilt);
    return rebuilt;
  }

 private:
  std::vector<std::pair<const Term*, Expr>> done_;
};

Expr reindex(const Expr& expr, const IndexMap& map, Rebuilt& rebuilt) {
  if (expr->kind == Kind::Constant || expr->kind == Kind::Result) return expr;
  return rebuilt.find_or_make(expr, [&] {
    Term term = *expr;
    if (!term.index.empty()) term.index = chain(map, term.index);
    if (term.kind != Kind::Concat) {
      for (Expr& arg : term.args) arg = reindex(arg, map, rebuilt);
    }
    return Expr(std::move(term));
  });
}

Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change, Rebuilt& rebuilt) {
  return rebuilt.find_or_make(expr, [&] {
    std::vector<Expr> args;
    args.reserve(expr->args.size());
    for (const Expr& arg : expr->args) args.push_back(rewrite(arg, change, rebuilt));
    Expr current = expr;
    if (!std::ranges::equal(args, expr->args, {}, &Expr::get, &Expr::get)) {
      Term term = *expr;
      term.args = std::move(args);
      current = Expr(std::move(term));
    }
    const Expr changed = change(current);
    return changed ? changed : current;
  });
}

void walk(const Expr& expr, const std::function<void(const Term&)>& visitor, bool into_parts,
          std::vector<const Term*>& seen) {
  if (!expr || std::ranges::find(seen, expr.get()) != seen.end()) return;
  seen.push_back(expr.get());
  if (into_parts || expr->kind != Kind::Concat) {
    for (const Expr& arg : expr->args) walk(arg, visitor, into_parts, seen);
  }
  visitor(*expr);
}

DType result_type(const OpInfo& op, DType argument) {
  switch (op.yields) {
    case OpInfo::Yields::Bool: return DType::Bool;
    case OpInfo::Yields::I32: return DType::I32;
    case OpInfo::Yields::I64: return DType::I64;
    case OpInfo::Yields::F32: return DType::F32;
    default: return op.op == Op::Where ? argument : compute_type(argument);
  }
}

}  // namespace

Expr::Expr(Term term) : term_(std::make_shared<const Term>(std::move(term))) {}

Expr constant(float value) {
  return Expr({.kind = Kind::Constant, .dtype = DType::F32, .bits = std::bit_cast<uint32_t>(value)});
}

Expr constant(int64_t value, DType dtype) {
  if (is_float(dtype)) return cast(constant(static_cast<float>(value)), dtype);
  const auto bits = static_cast<uint64_t>(dtype == DType::Bool ? static_cast<int64_t>(value != 0) : value);
  return cast(Expr({.kind = Kind::Constant, .dtype = compute_type(dtype), .bits = bits}), dtype);
}

Expr position(Layout index) { return Expr({.kind = Kind::Position, .dtype = DType::I32, .index = {std::move(index)}}); }

Expr load(BufferId buffer, DType dtype, Layout index) {
  Term term{.kind = Kind::Load, .dtype = dtype, .buffer = buffer};
  term.index.push_back(std::move(index));
  return Expr(std::move(term));
}

Expr offset_by(const Expr& direct, Expr offset, int64_t step, int64_t reach) {
  Term term = *direct;
  term.args = {std::move(offset)};
  term.step = step;
  term.reach = reach;
  return Expr(std::move(term));
}

Expr result(int slot, DType dtype) { return Expr({.kind = Kind::Result, .dtype = dtype, .slot = slot}); }

Expr apply(Op op, std::vector<Expr> args) {
  const OpInfo& row = info(op);
  const DType argument = args.back()->dtype;
  if (row.formula(argument).empty()) fail("{} is not defined for {} tensors", row.name, name_of(argument));
  return Expr({.kind = Kind::Apply, .dtype = result_type(row, argument), .op = op, .args = std::move(args)});
}

Expr cast(Expr value, DType dtype) {
  if (value->dtype == dtype) return value;
  return Expr({.kind = Kind::Apply, .dtype = dtype, .op = Op::Cast, .args = {std::move(value)}});
}

Expr concat(std::vector<Expr> parts, std::vector<int64_t> extents, int64_t rows) {
  if (parts.size() == 1) return parts[0];
  const DType dtype = parts[0]->dtype;
  const int64_t count = rows * std::accumulate(extents.begin(), extents.end(), int64_t{0});
  return Expr({.kind = Kind::Concat,
               .dtype = dtype,
               .index = {Layout::contiguous(count)},
               .args = std::move(parts),
               .extents = std::move(extents)});
}

Expr reindex(const Expr& expr, const IndexMap& map) {
  Rebuilt rebuilt;
  return expr ? reindex(expr, map, rebuilt) : expr;
}

Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change) {
  Rebuilt rebuilt;
  return expr ? rewrite(expr, change, rebuilt) : expr;
}

void visit(const Expr& expr, const std::function<void(const Term&)>& visitor) {
  if (!expr) return;
  if (expr->args.empty()) return visitor(*expr);
  std::vector<const Term*> seen;
  seen.reserve(32);
  walk(expr, visitor, true, seen);
}

void visit_domain(const Expr& expr, const std::function<void(const Term&)>& visitor) {
  std::vector<const Term*> seen;
  walk(expr, visitor, false, seen);
}

int64_t tree_size(const Expr& expr) {
  if (!expr) return 0;
  int64_t size = 1;
  for (const Expr& arg : expr->args) size += tree_size(arg);
  return size;
}

bool contains(const Expr& expr, const std::function<bool(const Term&)>& test) {
  bool found = false;
  visit(expr, [&](const Term& term) { found = found || test(term); });
  return found;
}

void add_to_key(const Expr& expr, Key& key) {
  if (!expr) return key.add(-1);
  const Term& term = *expr;
  const auto byte = [](auto value, int at) { return static_cast<int64_t>(value) << (8 * at); };
  key.add(byte(term.kind, 0) | byte(term.dtype, 1) | byte(term.op, 2) | byte(term.args.size(), 3) |
          byte(term.index.size(), 4) | byte(term.slot, 5));
  if (term.kind == Kind::Constant) key.add(term.bits);
  if (term.kind == Kind::Load) key.add(term.buffer, term.step, term.reach);
  for (const Layout& layout : term.index) {
    key.add(layout.axes().size(), layout.offset());
    for (const Axis& axis : layout.axes()) key.add(axis.size, axis.stride);
  }
  for (const int64_t extent : term.extents) key.add(extent);
  for (const Expr& arg : term.args) add_to_key(arg, key);
}

bool same(const Expr& a, const Expr& b) {
  if (a.get() == b.get()) return true;
  if (!a || !b) return false;
  const auto fields = [](const Term& t) {
    return std::tie(t.kind, t.dtype, t.op, t.buffer, t.slot, t.bits, t.step, t.reach, t.index, t.extents);
  };
  return fields(*a) == fields(*b) && std::ranges::equal(a->args, b->args, same);
}

bool constant_along(const Expr& expr, int64_t outer, int64_t size, int64_t inner) {
  return same(expr, reindex(expr, {Layout({{outer, size * inner}, {size, 0}, {inner, 1}})}));
}

}  // namespace torchwick::ir
