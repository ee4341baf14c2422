#include "kernels/codegen/expr_writer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "kernels/codegen/formats.h"

namespace torchwick::kernels {
namespace {

using ir::DType;
using ir::Expr;
using ir::Term;
using Kind = Term::Kind;

std::string number(const ExprWriter::Element& element) {
  return element.lane == 0 ? element.start : fmt::format("({} + {}u)", element.start, element.lane);
}

std::string word_at(const BoundBuffer& buffer, const std::string& word) {
  if (buffer.atomic) return fmt::format("atomicLoad(&{}[{}])", buffer.name, word);
  if (buffer.words == 1) return fmt::format("{}[{}]", buffer.name, word);
  return fmt::format("{0}[({1}) / {2}u][({1}) % {2}u]", buffer.name, word, buffer.words);
}

int64_t width_of(const Term& concat) {
  return std::accumulate(concat.extents.begin(), concat.extents.end(), int64_t{0});
}

}  // namespace

bool keeps_packets(const ir::Layout& layout, int64_t length) {
  const auto& axes = layout.axes();
  if (axes.empty() || layout.offset() % length != 0) return false;
  return axes.back().stride == 1 && axes.back().size % length == 0 &&
         std::all_of(axes.begin(), axes.end() - 1, [&](const ir::Axis& axis) { return axis.stride % length == 0; });
}

bool is_uniform(const Expr& expr, int64_t length) {
  if (expr->kind == Kind::Result) return false;
  if (!expr->index.empty()) {
    const auto& axes = expr->index.front().axes();
    if (axes.empty() || axes.back().stride != 0 || axes.back().size % length != 0) return false;
  }
  return expr->kind == Kind::Concat ||
         std::ranges::all_of(expr->args, [&](const Expr& arg) { return is_uniform(arg, length); });
}

bool is_packed(const Term& access, int64_t length) {
  if (!access.args.empty() && (access.step % length != 0 || !is_uniform(access.args[0], length))) return false;
  return std::ranges::all_of(access.index, [&](const ir::Layout& layout) { return keeps_packets(layout, length); });
}

bool has_regular_packets(const Term& access, int64_t length) {
  const auto keeps = [&](const ir::Layout& layout) { return keeps_packets(layout, length); };
  if (!std::ranges::all_of(std::span(access.index).first(access.index.size() - 1), keeps)) return false;
  const auto& axes = access.index.back().axes();
  for (auto axis = axes.rbegin(); axis != axes.rend(); length /= axis++->size) {
    if (axis->size % length == 0) return true;
    if (length % axis->size != 0) break;
  }
  return false;
}

void ExprWriter::statement(std::string_view text) { body_.append(2 * blocks_.size() + 2, ' ').append(text) += '\n'; }

std::string ExprWriter::let(const std::string& value) {
  std::string name = fmt::format("v{}", names_++);
  statement(fmt::format("let {} = {};", name, value));
  return name;
}

void ExprWriter::open_block(std::string_view head) {
  statement(fmt::format("{} {{", head));
  blocks_.push_back(known_.size());
}

void ExprWriter::close_block() {
  known_.resize(blocks_.back());
  blocks_.pop_back();
  statement("}");
}

void ExprWriter::finish_function(std::string_view signature) {
  builder_.add_code(fmt::format("fn {} {{\n{}}}\n\n", signature, body_));
  body_.clear();
  known_.clear();
  names_ = 0;
}

template <class Make>
std::string ExprWriter::remembered(const Term* term, const std::string& element, Make&& make) {
  for (const Known& known : known_) {
    if (known.term == term && known.element == element) return known.name;
  }
  std::string name = make();
  known_.push_back({term, element, name});
  return name;
}

std::string ExprWriter::value(const Expr& expr, const Element& element) {
  if (element.lane != 0 && is_uniform(expr, element.packet)) return value(expr, {element.start, 0, element.packet});
  return remembered(expr.get(), number(element), [&] { return evaluate(expr, element); });
}

std::string ExprWriter::evaluate(const Expr& expr, const Element& element) {
  switch (expr->kind) {
    case Kind::Constant: return constant(expr);
    case Kind::Position: return let(fmt::format("i32({})", position(expr, 0, element)));
    case Kind::Load: return load(expr, element);
    case Kind::Result:
      return element.packet > 1 ? fmt::format("r{}[{}]", expr->slot, element.lane) : fmt::format("r{}", expr->slot);
    case Kind::Apply: return apply(*expr, element);
    default: return concat(expr, element);
  }
}

std::string ExprWriter::constant(const Expr& expr) {
  for (const Declared& declared : declared_) {
    if (declared.expr.get() == expr.get()) return declared.name;
  }
  std::string bits = builder_.add_parameter(static_cast<uint32_t>(expr->bits));
  if (expr->dtype == DType::I64) {
    bits = fmt::format("vec2u({}, {})", bits, builder_.add_parameter(static_cast<uint32_t>(expr->bits >> 32)));
  }
  return declared_.emplace_back(Declared{expr, 0, decode(expr->dtype, bits, "0u")}).name;
}

std::string ExprWriter::apply(const Term& term, const Element& element) {
  std::vector<std::string> args;
  args.reserve(term.args.size());
  for (const Expr& arg : term.args) args.push_back(value(arg, element));
  const DType argument = term.args.back()->dtype;
  if (term.op == ir::Op::Cast) {
    const std::string converted = convert(argument, term.dtype, args[0]);
    return converted == args[0] ? converted : let(converted);
  }

  const ir::OpInfo& op = info(term.op);
  const std::string name = fmt::format("{}_{}", op.name, name_of(compute_type(argument)));
  if (std::ranges::find(declared_ops_, name) == declared_ops_.end()) {
    declared_ops_.push_back(name);
    std::vector<std::string> parameters;
    parameters.reserve(args.size());
    for (size_t i = 0; i < args.size(); ++i) {
      parameters.push_back(fmt::format("{}: {}", "xyz"[i], wgsl_type(term.args[i]->dtype)));
    }
    builder_.add_code(fmt::format("fn {}({}) -> {} {{ return {}; }}\n", name, fmt::join(parameters, ", "),
                                  wgsl_type(term.dtype), op.formula(argument)));
  }
  return let(fmt::format("{}({})", name, fmt::join(args, ", ")));
}

// Where a packet holds whole rows, as of the pairs that RoPE stacks, each lane knows its part.
std::string ExprWriter::interleaved(const Expr& expr, const Element& element) {
  const auto width = static_cast<int>(width_of(*expr));
  size_t part = 0;
  int column = element.lane % width;
  while (column >= expr->extents[part]) column -= static_cast<int>(expr->extents[part++]);
  const auto extent = static_cast<int>(expr->extents[part]);
  const std::string start = remembered(expr.get(), fmt::format("start {} {}", extent, element.start), [&] {
    return let(fmt::format("{} / {}u * {}u", position(expr, 0, {element.start}), width, extent));
  });
  return value(expr->args[part], {start, element.lane / width * extent + column, element.packet / width * extent});
}

// Every part is evaluated, at the nearest place inside it. Branches would make their loads wait for one another.
std::string ExprWriter::concat(const Expr& expr, const Element& element) {
  const auto holds_packets = [&](int64_t extent) { return extent % element.packet == 0; };
  const auto is_power_of_two = [](int64_t extent) { return std::has_single_bit(static_cast<uint64_t>(extent)); };
  const bool in_order =
      std::ranges::all_of(expr->index, [&](auto& layout) { return keeps_packets(layout, element.packet); });
  if (in_order && element.packet % width_of(*expr) == 0 && std::ranges::all_of(expr->extents, is_power_of_two)) {
    return interleaved(expr, element);
  }
  const bool whole = in_order && std::ranges::all_of(expr->extents, holds_packets);
  // Where a packet stays inside one part, its lanes share all but the values.
  const Element first = whole ? Element{element.start, 0, element.packet} : Element{number(element)};
  const auto once = [&](std::string_view what, size_t part, auto&& make) {
    return remembered(expr.get(), fmt::format("{} {} {} {}", what, part, first.start, first.packet), make);
  };
  const auto extent = [&](size_t part) {
    return once("extent", part, [&] { return builder_.add_parameter(expr->extents[part]); });
  };
  const std::string at = once("at", 0, [&] { return let(position(expr, 0, first)); });
  const std::string width = once("width", 0, [&] { return builder_.add_divisor(width_of(*expr)); });
  const std::string row = once("row", 0, [&] { return let(fmt::format("{} / {}", at, width)); });
  std::string column;
  std::string chosen;
  for (size_t part = 0; part < expr->args.size(); ++part) {
    column = once("column", part, [&] {
      return let(part == 0 ? fmt::format("i32({} % {})", at, width)
                           : fmt::format("{} - i32({})", column, extent(part - 1)));
    });
    const std::string inside = once("inside", part, [&] {
      return let(fmt::format("{0} * {1} + min(u32(max({2}, 0)), {1} - {3}u)", row, extent(part), column, first.packet));
    });
    const std::string candidate = value(expr->args[part], {inside, whole ? element.lane : 0, first.packet});
    chosen = part == 0 ? candidate : let(fmt::format("select({}, {}, {} >= 0)", chosen, candidate, column));
  }
  return chosen;
}

std::string ExprWriter::layout_formula(const ir::Layout& layout, int64_t base) {
  std::string formula = builder_.add_size(layout.offset() - base);
  std::string rest = "at";
  const auto& axes = layout.axes();
  for (size_t a = axes.size(); a-- > 0;) {
    const std::string size = a > 0 ? builder_.add_divisor(axes[a].size) : "";
    if (axes[a].stride != 0) formula += a > 0 ? fmt::format(" + {} % {}", rest, size) : fmt::format(" + {}", rest);
    if (axes[a].stride > 1) formula += fmt::format(" * {}", builder_.add_size(axes[a].stride));
    rest += fmt::format(" / {}", size);
  }
  return formula;
}

// Equal loads share a function, and so their parameters, which lets the driver see that they are equal.
std::string ExprWriter::position(const Expr& expr, int64_t base, const Element& element) {
  if (element.packet > 1 && element.lane != 0 && has_regular_packets(*expr, element.packet)) {
    return position_in_packet(expr, base, element);
  }
  auto found = std::ranges::find_if(declared_, [&](const Declared& other) {
    if (!expr->is_load()) return other.expr.get() == expr.get();
    return other.expr->buffer == expr->buffer && other.base == base && other.expr->index == expr->index;
  });
  if (found == declared_.end()) {
    std::string steps;
    for (const ir::Layout& layout : expr->index) {
      steps += fmt::format(" at = {};", layout_formula(layout, &layout == &expr->index.back() ? base : 0));
    }
    found = declared_.insert(found, {expr, base, fmt::format("at{}", declared_.size())});
    builder_.add_code(fmt::format("fn {}(i: u32) -> u32 {{ var at = i;{} return at; }}\n", found->name, steps));
  }
  return fmt::format("{}({})", found->name, number(element));
}

// The lanes share the divisions that find the first of them.
std::string ExprWriter::position_in_packet(const Expr& expr, int64_t base, const Element& element) {
  std::string formula = position(expr, base, {element.start});
  const auto& axes = expr->index.back().axes();
  int64_t rest = element.lane;
  for (size_t a = axes.size(); rest > 0; rest /= axes[a].size) {
    const auto [size, stride] = axes[--a];
    if (stride == 0 || rest % size == 0) continue;
    const auto declare = [&] { return builder_.add_size(axes[a].stride); };
    formula += fmt::format(" + {}u", rest % size);
    if (stride > 1) formula += fmt::format(" * {}", remembered(expr.get(), fmt::format("stride {}", a), declare));
  }
  return fmt::format("({})", formula);
}

std::string ExprWriter::address(const Expr& access, const BoundBuffer& buffer, const Element& element) {
  const std::string direct = position(access, buffer.base, element);
  const std::string at =
      access->args.empty() ? direct : fmt::format("{} + u32({})", direct, value(access->args[0], element));
  return let(buffer.own_elements > 0 ? fmt::format("({}) % {}u", at, buffer.own_elements) : at);
}

std::string ExprWriter::strips(const Expr& expr, const Element& element, int count) {
  constexpr int kStrip = ir::BlockFormat::kStrip;
  const BoundBuffer buffer = builder_.bind_blocks(*expr);
  // The mask changes nothing, but shows the driver what the strips share.
  const std::string at = let(fmt::format("{} & ~{}u", address(expr, buffer, element), count * kStrip - 1));
  std::vector<std::string> each;
  each.reserve(count);
  for (int strip = 0; strip < count; ++strip)
    each.push_back(fmt::format("packed_{}({} | {}u)", buffer.name, at, strip * kStrip));
  return fmt::format("array({})", fmt::join(each, ", "));
}

std::string ExprWriter::words(const Expr& expr, const Element& element) {
  const int count = element.packet / 2;
  const BoundBuffer buffer = builder_.bind_for_reading(*expr, count);
  const std::string at = address(expr, buffer, element);
  if (buffer.words == count) return fmt::format("{}[{} / {}u]", buffer.name, at, element.packet);
  std::vector<std::string> words;
  words.reserve(count);
  for (int word = 0; word < count; ++word) words.push_back(word_at(buffer, fmt::format("{} / 2u + {}u", at, word)));
  return fmt::format("vec{}u({})", count, fmt::join(words, ", "));
}

// Packets feed sums, which are better off without the rounding to the tensor's dtype.
std::string ExprWriter::load_quantized(const Expr& expr, const Element& element) {
  const BoundBuffer buffer = builder_.bind_blocks(*expr);
  if (element.packet < 4 || !is_packed(*expr, element.packet)) {
    const std::string at = address(expr, buffer, element);
    const std::string quad =
        let(fmt::format("strip_quad(unpacked_{0}(packed_{0}({1})), {1} / 4u % 4u)", buffer.name, at));
    return let(convert(DType::F32, expr->dtype, fmt::format("{}[{} % 4u]", quad, at)));
  }
  const auto once = [&](std::string_view what, auto&& make) {
    return remembered(expr.get(), fmt::format("{} {}", what, element.start), make);
  };
  const std::string at = once("address", [&] { return address(expr, buffer, {element.start, 0, element.packet}); });
  const std::string whole =
      once("strip", [&] { return let(fmt::format("unpacked_{0}(packed_{0}({1}))", buffer.name, at)); });
  const std::string quad = once(fmt::format("quad {}", element.lane / 4), [&] {
    return let(fmt::format("strip_quad({}, {} / 4u % 4u + {}u)", whole, at, element.lane / 4));
  });
  return fmt::format("{}[{}]", quad, element.lane % 4);
}

std::string ExprWriter::load(const Expr& expr, const Element& element) {
  if (builder_.format_of(*expr) != nullptr) return load_quantized(expr, element);
  const DType stored = builder_.stored_type(*expr);
  const int64_t size = size_of(stored);
  if (element.packet > 1 && is_float(stored) && is_packed(*expr, element.packet))
    return load_from_packet(expr, element);

  const BoundBuffer buffer = builder_.bind_for_reading(*expr, 1);
  const std::string at = address(expr, buffer, element);
  if (stored == DType::I64) {
    return let(fmt::format("vec2u({}, {})", word_at(buffer, fmt::format("2u * {}", at)),
                           word_at(buffer, fmt::format("2u * {} + 1u", at))));
  }
  if (size == 4) return let(decode(compute_type(expr->dtype), word_at(buffer, at), "0u"));
  return let(decode(stored, word_at(buffer, fmt::format("{} / {}u", at, 4 / size)),
                    fmt::format("({} % {}u * {}u)", at, 4 / size, 8 * size)));
}

std::string ExprWriter::load_from_packet(const Expr& expr, const Element& element) {
  const int64_t size = size_of(builder_.stored_type(*expr));
  const auto words = static_cast<int>(std::min<int64_t>(element.packet * size / 4, 4));
  const BoundBuffer buffer = builder_.bind_for_reading(*expr, words);
  const int64_t word = element.lane * size / 4;
  const std::string at = remembered(expr.get(), fmt::format("address {}", element.start), [&] {
    return address(expr, buffer, {element.start, 0, element.packet});
  });

  std::string bits = word_at(buffer, fmt::format("{} / {}u + {}u", at, 4 / size, word));
  if (buffer.words == words && words > 1) {
    const std::string item = remembered(expr.get(), fmt::format("item {} {}", word / words, element.start), [&] {
      return let(fmt::format("{}[{} / {}u + {}u]", buffer.name, at, int64_t{4} * words / size, word / words));
    });
    bits = fmt::format("{}[{}]", item, word % words);
  }
  return let(decode(buffer.stored, bits, fmt::format("{}u", element.lane * size % 4 * 8)));
}

}  // namespace torchwick::kernels
