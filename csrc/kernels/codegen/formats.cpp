#include "kernels/codegen/formats.h"

#include <fmt/format.h>

#include <algorithm>

namespace torchwick::kernels {
namespace {

using enum ir::DType;

// A format that these lists lack is only slower.
constexpr std::string_view kWithoutOffsets[] = {"Q4_0",   "Q5_0",    "Q8_0",   "Q3_K",  "Q6_K",    "IQ1_S",
                                                "IQ1_M",  "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
                                                "IQ4_NL", "IQ4_XS",  "MXFP4",  "NVFP4", "FP8",     "INT4"};
constexpr std::string_view kSharingFactors[] = {"Q4_0",   "Q4_1",  "Q5_0",    "Q5_1",    "Q8_0",  "Q4_K",
                                                "Q5_K",   "IQ1_S", "IQ2_XXS", "IQ3_XXS", "IQ3_S", "IQ4_NL",
                                                "IQ4_XS", "MXFP4", "FP8",     "INT4"};

std::string change_compute_type(ir::DType from, ir::DType to, std::string_view value) {
  if (from == to) return std::string(value);
  if (to == Bool) {
    if (from == F32) return fmt::format("(order_key({}) != 0)", value);
    return fmt::format(fmt::runtime(from == I64 ? "any({} != vec2u())" : "({} != 0)"), value);
  }
  if (from == I64) return fmt::format(fmt::runtime(to == F32 ? "i64_to_f32({})" : "i32({}.x)"), value);
  if (to == I64) return fmt::format(fmt::runtime(from == F32 ? "f32_to_i64({})" : "widen(i32({}))"), value);
  return fmt::format("{}({})", wgsl_type(to), value);
}

}  // namespace

std::string_view wgsl_type(ir::DType dtype) { return dtype == I64 ? "vec2u" : name_of(compute_type(dtype)); }

std::string decode(ir::DType dtype, std::string_view word, std::string_view shift) {
  switch (dtype) {
    case Bool: return fmt::format("((({} >> {}) & 0xffu) != 0u)", word, shift);
    case U8: return fmt::format("i32(({} >> {}) & 0xffu)", word, shift);
    case I8: return fmt::format("(i32({} << (24u - {})) >> 24u)", word, shift);
    case I16: return fmt::format("(i32({} << (16u - {})) >> 16u)", word, shift);
    case I32: return fmt::format("i32({})", word);
    case I64: return std::string(word);
    case F16: return fmt::format("unpack_halves({} >> {}).x", word, shift);
    case BF16:
      if (shift == "0u") return fmt::format("bitcast<f32>({} << 16u)", word);
      return fmt::format("bitcast<f32>(({} << (16u - {})) & 0xffff0000u)", word, shift);
    default: return fmt::format("bitcast<f32>({})", word);
  }
}

std::string encode(ir::DType dtype, std::string_view value) {
  switch (dtype) {
    case U8:
    case I8: return fmt::format("(u32({}) & 0xffu)", value);
    case I16: return fmt::format("(u32({}) & 0xffffu)", value);
    case I64: return std::string(value);
    case F16: return fmt::format("f16_bits({})", value);
    case BF16: return fmt::format("bf16_bits({})", value);
    case F32: return fmt::format("bitcast<u32>({})", value);
    default: return fmt::format("u32({})", value);
  }
}

std::string convert(ir::DType from, ir::DType to, std::string_view value) {
  std::string changed = change_compute_type(compute_type(from), compute_type(to), value);
  if (to == compute_type(to)) return changed;
  if (is_float(to)) return fmt::format("round_to_{}({})", name_of(to), changed);
  return decode(to, fmt::format("u32({})", changed), "0u");
}

bool has_offsets(const ir::BlockFormat& format) { return std::ranges::count(kWithoutOffsets, format.decoder()) == 0; }

bool has_f16_factors(const ir::BlockFormat& format) {
  return format.name.starts_with('Q') || format.name.starts_with("IQ");
}

bool strips_share_factors(const ir::BlockFormat& format) {
  return std::ranges::count(kSharingFactors, format.decoder()) > 0;
}

}  // namespace torchwick::kernels
