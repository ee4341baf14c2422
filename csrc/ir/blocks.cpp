#include "ir/blocks.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"

namespace torchwick::ir {
namespace {

constexpr BlockFormat kFormats[] = {
    {"Q4_0", 32, {2, 16}},        {"Q4_1", 32, {4, 16}},           {"Q5_0", 32, {2, 4, 16}},
    {"Q5_1", 32, {4, 4, 16}},     {"Q8_0", 32, {2, 32}},           {"IQ4_NL", 32, {2, 16}},
    {"Q2_K", 256, {16, 64, 4}},   {"Q3_K", 256, {32, 64, 12, 2}},  {"Q4_K", 256, {16, 128}},
    {"Q5_K", 256, {16, 32, 128}}, {"Q6_K", 256, {128, 64, 16, 2}}, {"IQ4_XS", 256, {4, 4, 128}},
};

}  // namespace

int64_t BlockFormat::group_bytes() const {
  return kGroupBlocks * std::accumulate(field_bytes.begin(), field_bytes.end(), int64_t{0});
}

int64_t BlockFormat::bytes_for(int64_t count) const { return ceil_div(count, group_elements()) * group_bytes(); }

std::span<const BlockFormat> block_formats() { return kFormats; }

const BlockFormat& block_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &BlockFormat::name);
  if (found == std::end(kFormats)) fail("{} is not a block type that the device decodes", name);
  return *found;
}

}  // namespace torchwick::ir
