#include "weights/floats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace torchwick::weights {
namespace {

using ir::DType;

constexpr uint32_t kInfinity = 0x7f800000;
// Between the biases of an f32's exponent and an f16's.
constexpr uint32_t kBiasGap = (127 - 15) << 23;

float from_half(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  float value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= 0x400) value = std::bit_cast<float>((magnitude << 13) + (magnitude >= 0x7c00 ? 2 : 1) * kBiasGap);
  return bits > 0x7fff ? -value : value;
}

// Drops so many low bits, to the nearest, and to the even one of two.
uint32_t rounded(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

uint32_t to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 16 & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > kInfinity) return sign | 0x7e00;
  if (std::abs(value) < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(std::abs(value) * 0x1p24F));
  return sign | std::min(rounded(magnitude - kBiasGap, 13), 0x7c00U);
}

}  // namespace

float load_float(DType dtype, const std::byte* from) {
  uint32_t bits = 0;
  dtype == DType::F32 ? std::memcpy(&bits, from, 4) : std::memcpy(&bits, from, 2);
  return dtype == DType::F16 ? from_half(bits) : std::bit_cast<float>(dtype == DType::BF16 ? bits << 16 : bits);
}

void store_float(DType dtype, float value, std::byte* to) {
  auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::F16) bits = to_half(value);
  if (dtype == DType::BF16) bits = std::isnan(value) ? 0x7fc0 : rounded(bits, 16);
  dtype == DType::F32 ? std::memcpy(to, &bits, 4) : std::memcpy(to, &bits, 2);
}

void convert_floats(const plan::Source& source, std::span<const std::byte> from, std::span<std::byte> to) {
  using Change = plan::Source::Change;
  const int64_t stored_size = size_of(source.stored);
  const int64_t kept_size = size_of(source.kept);
  for (int64_t i = 0; i < std::ssize(from) / stored_size; ++i) {
    float value = load_float(source.stored, &from[i * stored_size]);
    if (source.change == Change::MinusOne) value -= 1;
    if (source.change == Change::LogOfNegative) value = static_cast<float>(std::log(-static_cast<double>(value)));
    store_float(source.kept, value, &to[i * kept_size]);
  }
}

}  // namespace torchwick::weights
