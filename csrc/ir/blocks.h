#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace torchwick::ir {

// One of GGUF's block types. A block there is a few fields end to end, which leaves most of them unaligned. Here, eight
// blocks make a group that holds their first fields, then their second, and so on. That aligns every field to its size,
// up to 16 bytes, and needs no padding.
struct BlockFormat {
  static constexpr int64_t kGroupBlocks = 8;
  // This many neighbouring elements share their scale in every format, and are decoded together.
  static constexpr int kStrip = 16;

  std::string_view name;
  int64_t elements;
  std::array<int64_t, 4> field_bytes;

  int64_t group_elements() const { return kGroupBlocks * elements; }
  int64_t group_bytes() const;
  int64_t bytes_for(int64_t count) const;
};

// kernels/wgsl/blocks.wgsl decodes each of these.
std::span<const BlockFormat> block_formats();
const BlockFormat& block_format(std::string_view name);

}  // namespace torchwick::ir
