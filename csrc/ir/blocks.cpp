#include "ir/blocks.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"

namespace torchwick::ir {
namespace {

// A group is a multiple of 16 bytes long, and a binding starts at a multiple of 256.
constexpr int64_t kAlignedGroups = 16;

// clang-format off
constexpr BlockFormat kFormats[] = {
    // name    elements  fields            book   group
    {"Q4_0",    32,      {2, 16}},
    {"Q4_1",    32,      {4, 16}},
    {"Q5_0",    32,      {2, 4, 16}},
    {"Q5_1",    32,      {4, 4, 16}},
    {"Q8_0",    32,      {2, 32}},
    {"Q2_K",    256,     {16, 64, 4}},
    {"Q3_K",    256,     {32, 64, 12, 2}},
    {"Q4_K",    256,     {16, 128}},
    {"Q5_K",    256,     {16, 32, 128}},
    {"Q6_K",    256,     {128, 64, 16, 2}},
    {"IQ1_S",   256,     {2, 32, 16},      16384},
    {"IQ1_M",   256,     {32, 16, 8},      16384},
    {"IQ2_XXS", 256,     {2, 64},          2048},
    {"IQ2_XS",  256,     {2, 64, 8},       4096},
    {"IQ2_S",   256,     {2, 64, 8, 8},    8192},
    {"IQ3_XXS", 256,     {2, 64, 32},      1024},
    {"IQ3_S",   256,     {2, 64, 40, 4},   2048},
    {"IQ4_NL",  32,      {2, 16}},
    {"IQ4_XS",  256,     {4, 4, 128}},
    {"MXFP4",   32,      {1, 16},          0,     16},
    {"NVFP4",   64,      {4, 32}},
    // Not GGUF's. They hold exactly what other files store in several tensors, and share a decoder up to the slash.
    {"NVFP4/scaled", 64, {4, 32, 4}},
    {"FP8/32",   32,     {4, 32}},
    {"FP8/128",  128,    {4, 128}},
    {"INT4/32",  32,     {4, 16}},
    {"INT4/128", 128,    {4, 64}},
};
// clang-format on

// The commonest sizes are spelt out, since a call for so few bytes would take most of a model's time to load.
void copy_field(std::byte* to, const std::byte* from, int64_t bytes) {
  switch (bytes) {
    case 2: std::memcpy(to, from, 2); break;
    case 16: std::memcpy(to, from, 16); break;
    default: std::memcpy(to, from, bytes);
  }
}

}  // namespace

int64_t BlockFormat::group_bytes() const {
  return group_blocks * std::accumulate(field_bytes.begin(), field_bytes.end(), int64_t{0});
}

int64_t BlockFormat::bytes_for(int64_t count) const {
  return ceil_div(count, group_elements()) * group_bytes() + ceil_div(count, kChapterElements) * book_bytes;
}

int64_t BlockFormat::aligned_elements() const {
  return book_bytes > 0 ? kChapterElements : kAlignedGroups * group_elements();
}

void BlockFormat::regroup(std::span<const std::byte> blocks, std::span<std::byte> groups) const {
  const int64_t size = group_bytes();
  const int64_t block_bytes = size / group_blocks;
  std::byte* to = groups.data();
  for (; !blocks.empty(); blocks = blocks.subspan(size)) {
    const std::byte* field = blocks.data();
    for (const int64_t bytes : field_bytes) {
      for (int64_t block = 0; block < group_blocks && bytes > 0; ++block, to += bytes) {
        copy_field(to, field + block * block_bytes, bytes);
      }
      field += bytes;
    }
  }
}

std::span<const BlockFormat> block_formats() { return kFormats; }

const BlockFormat& block_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &BlockFormat::name);
  if (found == std::end(kFormats)) fail("{} is not a block type that the device decodes", name);
  return *found;
}

}  // namespace torchwick::ir
