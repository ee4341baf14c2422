#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/lru_cache.h"
#include "ir/dtype.h"
#include "ir/layout.h"
#include "ir/ops.h"

namespace torchwick::ir {

using BufferId = int32_t;

struct Term;

// A value for every element of a domain, as a function of the element's row-major number. Expressions are immutable
// and share their parts. A null one means "absent".
class Expr {
 public:
  Expr() = default;
  explicit Expr(Term term);

  const Term* operator->() const { return term_.get(); }
  const Term& operator*() const { return *term_; }
  const Term* get() const { return term_.get(); }
  explicit operator bool() const { return term_ != nullptr; }

 private:
  std::shared_ptr<const Term> term_;
};

struct Term {
  enum class Kind : uint8_t {
    Constant,  // `bits`, in the compute type
    Position,  // the number that `index` yields
    Load,      // the element of `buffer` at `index`, plus args[0] if there is one
    Result,    // what the node's kernel made of input number `slot`
    Apply,     // `op` of `args`
    Concat,    // at `index`, rows made of `extents[k]` elements of each `args[k]`, which have domains of their own
  };

  Kind kind;
  DType dtype;
  Op op = Op::Cast;
  BufferId buffer = -1;
  int slot = 0;
  uint64_t bits = 0;
  // A load's computed offset is a multiple of `step`, and at most `reach`.
  int64_t step = 0;
  int64_t reach = 0;
  IndexMap index = {};
  std::vector<Expr> args = {};
  std::vector<int64_t> extents = {};

  bool is(Op wanted) const { return kind == Kind::Apply && op == wanted; }
  bool is_load() const { return kind == Kind::Load; }
  bool is_direct_load() const { return is_load() && args.empty(); }
  // The size of the domain, for the kinds that have an index.
  int64_t count() const { return index.front().count(); }
  int64_t first_element() const { return index.back().offset(); }
  int64_t end_element() const { return index.back().last_position() + reach + 1; }
  int64_t first_byte() const { return first_element() * size_of(dtype); }
  int64_t end_byte() const { return end_element() * size_of(dtype); }
};

Expr constant(float value);
Expr constant(int64_t value, DType dtype);
Expr position(Layout index);
Expr load(BufferId buffer, DType dtype, Layout index);
// The load `direct`, moved on by an i32 number of elements.
Expr offset_by(const Expr& direct, Expr offset, int64_t step, int64_t reach);
Expr result(int slot, DType dtype);
Expr apply(Op op, std::vector<Expr> args);
Expr cast(Expr value, DType dtype);
Expr concat(std::vector<Expr> parts, std::vector<int64_t> extents, int64_t rows);

inline Expr operator+(Expr x, Expr y) { return apply(Op::Add, {std::move(x), std::move(y)}); }
inline Expr operator-(Expr x, Expr y) { return apply(Op::Sub, {std::move(x), std::move(y)}); }
inline Expr operator*(Expr x, Expr y) { return apply(Op::Mul, {std::move(x), std::move(y)}); }
inline Expr operator/(Expr x, Expr y) { return apply(Op::Div, {std::move(x), std::move(y)}); }
inline Expr operator&(Expr x, Expr y) { return apply(Op::And, {std::move(x), std::move(y)}); }
inline Expr operator|(Expr x, Expr y) { return apply(Op::Or, {std::move(x), std::move(y)}); }
inline Expr operator~(Expr x) { return apply(Op::Not, {std::move(x)}); }
inline Expr operator-(Expr x) { return apply(Op::Neg, {std::move(x)}); }
inline Expr equal(Expr x, Expr y) { return apply(Op::Equal, {std::move(x), std::move(y)}); }
inline Expr less(Expr x, Expr y) { return apply(Op::Less, {std::move(x), std::move(y)}); }
inline Expr less_equal(Expr x, Expr y) { return apply(Op::LessEqual, {std::move(x), std::move(y)}); }
inline Expr where(Expr test, Expr x, Expr y) { return apply(Op::Where, {std::move(test), std::move(x), std::move(y)}); }
inline Expr int32(int64_t value) { return constant(value, DType::I32); }
inline Expr widened(const Expr& value) { return cast(value, compute_type(value->dtype)); }

// The expression whose element i is the element `map(i)` of `expr`.
Expr reindex(const Expr& expr, const IndexMap& map);
// Rebuilds from the leaves up. `change` returns a term's replacement, or null to keep it.
Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& change);
// Calls `visitor` once for each distinct term.
void visit(const Expr& expr, const std::function<void(const Term&)>& visitor);
// The same, but not for the parts of a concatenation: only for terms that share the domain of `expr`.
void visit_domain(const Expr& expr, const std::function<void(const Term&)>& visitor);
bool contains(const Expr& expr, const std::function<bool(const Term&)>& test);

// The number of terms, counting a shared one each time that it is used.
int64_t tree_size(const Expr& expr);

void add_to_key(const Expr& expr, Key& key);
bool same(const Expr& a, const Expr& b);
// Whether `expr`, over a domain seen as three axes, is provably the same all along the middle one.
bool constant_along(const Expr& expr, int64_t outer, int64_t size, int64_t inner);

}  // namespace torchwick::ir
