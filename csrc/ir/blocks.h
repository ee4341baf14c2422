#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace torchwick::ir {

// One of GGUF's block types. A block there is a few fields end to end, which leaves most of them unaligned. Here, a few
// blocks make a group that holds their first fields, then their second, and so on. That aligns every field to its size,
// up to 16 bytes, and needs no padding.
//
// Some types store indices into a table of levels, their code book. A copy of it opens each *chapter* of a tensor, so
// that a kernel finds it at the start of any part that it binds.
struct BlockFormat {
  // This many neighbouring elements share their scale in every format, and are decoded together.
  static constexpr int kStrip = 16;
  static constexpr int64_t kChapterElements = int64_t{1} << 24;

  std::string_view name;
  int64_t elements;
  std::array<int64_t, 4> field_bytes;
  int64_t book_bytes = 0;
  int64_t group_blocks = 8;

  std::string_view decoder() const { return name.substr(0, name.find('/')); }
  int64_t group_elements() const { return group_blocks * elements; }
  int64_t group_bytes() const;
  int64_t bytes_for(int64_t count) const;
  // A binding may start at any multiple of this many elements.
  int64_t aligned_elements() const;
  // From a file's order of bytes to the device's, for whole groups.
  void regroup(std::span<const std::byte> blocks, std::span<std::byte> groups) const;
};

// kernels/codegen/blocks.wgsl decodes each of these.
std::span<const BlockFormat> block_formats();
const BlockFormat& block_format(std::string_view name);

}  // namespace torchwick::ir
