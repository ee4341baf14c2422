#pragma once

#include <cstdint>
#include <string_view>

namespace torchwick::ir {

enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32 };

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32"};
  return kNames[static_cast<int>(dtype)];
}

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t kSizes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4};
  return kSizes[static_cast<int>(dtype)];
}

constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }

// Narrow types exist only in memory: arithmetic is done in bool, i32, i64 or f32.
constexpr DType compute_type(DType dtype) {
  if (is_float(dtype)) return DType::F32;
  return dtype == DType::Bool || dtype == DType::I64 ? dtype : DType::I32;
}

}  // namespace torchwick::ir
