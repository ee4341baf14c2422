#include "kernels/codegen/hooks.h"

#include <fmt/ranges.h>

#include "kernels/codegen/formats.h"

namespace torchwick::kernels {
namespace {

std::string signature(std::string_view name, const Results& results, bool quads = false) {
  std::string text = fmt::format("{}(i: u32", name);
  for (const ir::Expr& result : results) {
    text += fmt::format(", r{}: {}", result->slot, quads ? "vec4f" : wgsl_type(result->dtype));
  }
  return text += ')';
}

std::string decoder(std::string_view suffix, std::string_view raw, std::string_view item,
                    const std::vector<std::string>& items) {
  return fmt::format("alias Raw{0} = {1};\nfn decoded{0}(raw: Raw{0}) -> array<{2}, {3}> {{ return array({4}); }}\n\n",
                     suffix, raw, item, items.size(), fmt::join(items, ", "));
}

std::string element_mask(int64_t size) { return size == 1 ? "0xffu" : "0xffffu"; }

}  // namespace

ir::Expr value_to_encode(const ir::Store& store, ir::DType stored) {
  const ir::Expr& value = store.value;
  const bool rounds = value->is(ir::Op::Cast) && value->dtype == stored && is_float(stored);
  return rounds && is_float(value->args[0]->dtype) ? value->args[0] : value;
}

void Hooks::add_store(std::string_view name, const ir::Store& store, const Results& results) {
  const bool shares_words = size_of(stored_type(*store.place)) < 4;
  pending_.push_back(
      {Pending::Form::Element, signature(name, results), store, bind_for_writing(*store.place, 1, shares_words)});
}

int64_t Hooks::add_unit_store(std::string_view name, const ir::Store& store) {
  const ir::Term& place = *store.place;
  const int64_t per_word = 4 / size_of(stored_type(place));
  if (per_word <= 1 || store.guard || !place.args.empty() || place.index.size() > 1 ||
      !place.index[0].is_contiguous()) {
    add_store(name, store);
    return place.count();
  }
  pending_.push_back({Pending::Form::Word, signature(name, {}), store, bind_for_writing(place, 1, false)});
  return ceil_div(place.index[0].offset() % per_word + place.count(), per_word);
}

void Hooks::add_packet_store(std::string_view name, const ir::Store& store, int length) {
  const auto words = static_cast<int>(length * size_of(stored_type(*store.place)) / 4);
  pending_.push_back({Pending::Form::Packet, fmt::format("{}(i: u32, values: array<vec4f, {}>)", name, length / 4),
                      store, bind_for_writing(*store.place, words, false), length});
}

void Hooks::add_quad_store(std::string_view name, const ir::Store& store, const Results& results) {
  const auto words = static_cast<int>(size_of(stored_type(*store.place)));
  share_bindings(true);
  pending_.push_back(
      {Pending::Form::Quad, signature(name, results, true), store, bind_for_writing(*store.place, words, false), 4});
}

void Hooks::add_late_quad_store(std::string_view name, const ir::Store& store, const Results& results) {
  add_quad_store(fmt::format("{}_words", name), store, results);
  Pending words = pending_.back();
  const int count = words.buffer.words;
  pending_.back().form = Pending::Form::QuadToWords;
  pending_.back().signature += fmt::format(" -> vec{}u", count);
  words.form = Pending::Form::Words;
  words.signature = fmt::format("{}(i: u32, words: vec{}u)", name, count);
  pending_.push_back(std::move(words));
}

void Hooks::add_run_store(std::string_view name, const ir::Store& store, int length) {
  const auto words = static_cast<int>(length * size_of(stored_type(*store.place)) / 4);
  share_bindings(true);
  pending_.push_back(
      {Pending::Form::Quad, signature(name, {}), store, bind_for_writing(*store.place, words, false), length});
}

void Hooks::write_stores() {
  for (const Pending& pending : pending_) {
    switch (pending.form) {
      case Pending::Form::Element: write_element_store(pending); break;
      case Pending::Form::Word: write_word_store(pending); break;
      case Pending::Form::QuadToWords: writer_.statement(fmt::format("return {};", packet_words(pending))); break;
      case Pending::Form::Words:
      case Pending::Form::Packet:
      case Pending::Form::Quad: write_packet_store(pending); break;
    }
    writer_.finish_function(pending.signature);
  }
  pending_.clear();
  share_bindings(false);
}

void Hooks::write_element_store(const Pending& pending) {
  const auto& [form, name, store, buffer, length] = pending;
  const std::string at = writer_.address(store.place, buffer, {"i"});
  if (store.guard) writer_.statement(fmt::format("if !{} {{ return; }}", writer_.value(store.guard, {"i"})));
  const std::string bits =
      writer_.let(encode(buffer.stored, writer_.value(value_to_encode(store, buffer.stored), {"i"})));

  const int64_t size = size_of(buffer.stored);
  if (size == 8) {
    writer_.statement(fmt::format("{0}[2u * {1}] = {2}.x; {0}[2u * {1} + 1u] = {2}.y;", buffer.name, at, bits));
  } else if (size == 4) {
    writer_.statement(fmt::format("{}[{}] = {};", buffer.name, at, bits));
  } else if (store.place->args.empty()) {
    const std::string shift = writer_.let(fmt::format("{} % {}u * {}u", at, 4 / size, 8 * size));
    const std::string word = fmt::format("&{}[{} / {}u]", buffer.name, at, 4 / size);
    writer_.statement(fmt::format("atomicAnd({}, ~({} << {}));", word, element_mask(size), shift));
    writer_.statement(fmt::format("atomicOr({}, {} << {});", word, bits, shift));
  } else {
    // Repeated indices race for the element, and one value must win whole.
    writer_.statement(fmt::format("let shift = {} % {}u * {}u;", at, 4 / size, 8 * size));
    writer_.statement(fmt::format("var old = atomicLoad(&{}[{} / {}u]);", buffer.name, at, 4 / size));
    writer_.open_block("loop");
    writer_.statement(fmt::format("let merged = (old & ~({} << shift)) | ({} << shift);", element_mask(size), bits));
    writer_.statement(
        fmt::format("let swap = atomicCompareExchangeWeak(&{}[{} / {}u], old, merged);", buffer.name, at, 4 / size));
    writer_.statement("if swap.exchanged { break; }");
    writer_.statement("old = swap.old_value;");
    writer_.close_block();
  }
}

// A word has one thread, so those at the ends can keep their other elements without atomics.
void Hooks::write_word_store(const Pending& pending) {
  const auto& [form, name, store, buffer, length] = pending;
  const int64_t size = size_of(buffer.stored);
  const int64_t per_word = 4 / size;
  const int64_t start = store.place->index[0].offset() - buffer.base;
  const std::string skipped = add_parameter(start % per_word);
  const std::string count = add_parameter(store.place->count());

  writer_.statement("var bits = 0u; var kept = 0u;");
  for (int64_t lane = 0; lane < per_word; ++lane) {
    const std::string element = writer_.let(fmt::format("i * {}u + {}u - {}", per_word, lane, skipped));
    const std::string inside = writer_.let(fmt::format("min({}, {} - 1u)", element, count));
    const std::string value = writer_.value(value_to_encode(store, buffer.stored), {inside});
    writer_.statement(fmt::format("bits |= {} << {}u;", encode(buffer.stored, value), 8 * size * lane));
    writer_.statement(
        fmt::format("kept |= select({}, 0u, {} == {}) << {}u;", element_mask(size), element, inside, 8 * size * lane));
  }
  const std::string word = fmt::format("{}[{} + i]", buffer.name, add_parameter(start / per_word));
  writer_.statement(fmt::format("if kept != 0u {{ bits = (bits & ~kept) | ({} & kept); }}", word));
  writer_.statement(fmt::format("{} = bits;", word));
}

std::string Hooks::packet_words(const Pending& pending) {
  const auto& [form, name, store, buffer, length] = pending;
  if (form == Pending::Form::Words) return "words";
  const ir::Expr value = form == Pending::Form::Packet ? ir::Expr() : value_to_encode(store, buffer.stored);
  const auto lane_bits = [&](int lane) {
    return encode(pending.buffer.stored, value ? writer_.value(value, {"i", lane, pending.length})
                                               : fmt::format("values[{}][{}]", lane / 4, lane % 4));
  };
  std::vector<std::string> words;
  words.reserve(buffer.words);
  for (int word = 0; word < buffer.words; ++word) {
    words.push_back(buffer.words == length
                        ? lane_bits(word)
                        : fmt::format("{} | ({} << 16u)", lane_bits(2 * word), lane_bits(2 * word + 1)));
  }
  return fmt::format("vec{}u({})", buffer.words, fmt::join(words, ", "));
}

void Hooks::write_packet_store(const Pending& pending) {
  const auto& [form, name, store, buffer, length] = pending;
  const std::string at = writer_.address(store.place, buffer, {"i"});
  if (store.guard) writer_.statement(fmt::format("if !{} {{ return; }}", writer_.value(store.guard, {"i"})));
  writer_.statement(fmt::format("{}[{} / {}u] = {};", buffer.name, at, length, packet_words(pending)));
}

void Hooks::add_value(std::string_view name, const ir::Expr& expr, const Results& results) {
  writer_.statement(fmt::format("return {};", writer_.value(expr, {"i"})));
  writer_.finish_function(fmt::format("{} -> {}", signature(name, results), wgsl_type(expr->dtype)));
}

void Hooks::add_packet(std::string_view name, const ir::Expr& expr, int length) {
  std::vector<std::string> quads;
  for (int start = 0; start < length; start += 4) {
    std::vector<std::string> lanes(4, "0.0");
    for (int lane = start; lane < std::min(start + 4, length); ++lane) {
      lanes[lane - start] = writer_.value(expr, {"i", lane, length});
    }
    quads.push_back(fmt::format("vec4f({})", fmt::join(lanes, ", ")));
  }
  writer_.statement(fmt::format("return array({});", fmt::join(quads, ", ")));
  writer_.finish_function(fmt::format("{}(i: u32) -> array<vec4f, {}>", name, quads.size()));
}

ir::DType Hooks::add_raw_packet(std::string_view suffix, const ir::Expr& expr, int length) {
  const std::string name = fmt::format("raw{}", suffix);
  const int64_t count = ceil_div(length, 4);
  const bool whole = expr->is_load() && length > 1 && is_packed(*expr, length);
  ir::DType dtype = ir::DType::F32;
  std::string type = fmt::format("array<vec4f, {}>", count);
  std::vector<std::string> quads;
  const bool is_strip = whole && format_of(*expr) != nullptr && length == ir::BlockFormat::kStrip;
  define(fmt::format("LEVELS{}", suffix), is_strip && format_of(*expr)->decoder() != "FP8");
  if (is_strip) {
    type = add_packed_strips(suffix, expr, 1);
    add_code(fmt::format("fn strip{0}(raw: Raw{0}) -> Strip {{ return unpacked_{1}(raw[0]); }}\n", suffix,
                         bind_blocks(*expr).name));
    for (int64_t q = 0; q < count; ++q) quads.push_back(fmt::format("strip_quad(strip{}(raw), {}u)", suffix, q));
  } else if (whole && format_of(*expr) == nullptr && size_of(stored_type(*expr)) == 2) {
    dtype = expr->dtype;
    type = fmt::format("vec{}u", length / 2);
    writer_.statement(fmt::format("return {};", writer_.words(expr, {"i", 0, length})));
    writer_.finish_function(fmt::format("{}(i: u32) -> {}", name, type));
    for (int64_t q = 0; q < count; ++q) {
      const auto lane = [&](int64_t j) {
        return decode(dtype, fmt::format("raw[{}]", 2 * q + j / 2), j % 2 == 0 ? "0u" : "16u");
      };
      quads.push_back(fmt::format("vec4f({}, {}, {}, {})", lane(0), lane(1), lane(2), lane(3)));
    }
  } else {
    add_packet(name, expr, length);
    for (int64_t q = 0; q < count; ++q) quads.push_back(fmt::format("raw[{}]", q));
  }
  add_code(decoder(suffix, type, "vec4f", quads));
  return dtype;
}

std::string Hooks::add_packed_strips(std::string_view suffix, const ir::Expr& load, int count) {
  std::string type = fmt::format("array<PackedStrip, {}>", count);
  writer_.statement(fmt::format("return {};", writer_.strips(load, {"i"}, count)));
  writer_.finish_function(fmt::format("raw{}(i: u32) -> {}", suffix, type));
  return type;
}

void Hooks::add_raw_strips(std::string_view suffix, const ir::Expr& load, int count) {
  std::vector<std::string> strips;
  strips.reserve(count);
  for (int strip = 0; strip < count; ++strip)
    strips.push_back(fmt::format("unpacked_{}(raw[{}])", bind_blocks(*load).name, strip));
  add_code(decoder(suffix, add_packed_strips(suffix, load, count), "Strip", strips));
}

void Hooks::add_fold(std::string_view suffix, const ir::Node& node, int packet) {
  const ir::DType dtype = compute_type(node.inputs[0]->dtype);
  const Results pair = {ir::result(0, dtype), ir::result(1, dtype)};
  add_code(fmt::format("alias Value{} = {};\n", suffix, wgsl_type(dtype)));
  // NVIDIA's driver loses bools in workgroup memory.
  add_code(fmt::format("alias Shared{} = {};\n", suffix, dtype == ir::DType::Bool ? "u32" : wgsl_type(dtype)));
  // The bindings of a node are counted with one for each buffer.
  share_bindings(packet > 1);
  const std::string start = packet > 1 ? writer_.let(fmt::format("i * {}u", packet)) : "i";
  std::string total = writer_.value(node.inputs[0], {start, 0, packet});
  for (int lane = 1; lane < packet; ++lane) {
    total = fmt::format("combine{}(0u, {}, {})", suffix, total, writer_.value(node.inputs[0], {start, lane, packet}));
  }
  share_bindings(false);
  writer_.statement(fmt::format("return {};", total));
  writer_.finish_function(fmt::format("element{}(i: u32) -> {}", suffix, wgsl_type(dtype)));
  add_value(fmt::format("identity{}", suffix), identity_of(node.combine, dtype));
  add_value(fmt::format("combine{}", suffix), ir::apply(node.combine, pair), pair);
}

}  // namespace torchwick::kernels
