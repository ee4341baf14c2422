#include "weights/packed.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "weights/floats.h"

namespace torchwick::weights {
namespace {

using Files = std::vector<std::span<const std::byte>>;
using plan::PackedMatrix;

// Reads every `step`th column of a grid.
class Numbers {
 public:
  Numbers(const plan::Grid& grid, const PackedMatrix& matrix, int64_t step, const Files& files) : grid_(grid) {
    if (grid.bits == 0) return;
    for (int64_t column = 0; column < matrix.columns; column += step)
      columns_.push_back(offset_along(grid.columns, column) * grid.bits);
    const std::span<const std::byte> file = files.at(grid.address / plan::Source::kFileSpan);
    bytes_ = file.subspan(std::min<size_t>(grid.address % plan::Source::kFileSpan, file.size()));
    width_ =
        std::max(std::ranges::max(columns_), offset_along(grid.columns, matrix.columns - 1) * grid.bits) + grid.bits;
  }

  void go_to_row(int64_t row) {
    row_ = offset_along(grid_.rows, row) * grid_.bits;
    if (row_ + width_ > 8 * std::ssize(bytes_)) fail("a quantised matrix reaches past the end of its tensors");
  }

  const std::byte* at(size_t column) const { return &bytes_[(row_ + columns_[column]) >> 3]; }

  // For numbers of up to 8 bits.
  uint8_t small(size_t column) const {
    return std::to_integer<uint8_t>(*at(column)) >> ((row_ + columns_[column]) & 7) & ((1U << grid_.bits) - 1);
  }

 private:
  const plan::Grid& grid_;
  std::span<const std::byte> bytes_;
  // These count bits.
  std::vector<int64_t> columns_;
  int64_t width_ = 0;
  int64_t row_ = 0;
};

int64_t row_bytes(const PackedMatrix& matrix, const ir::BlockFormat& format) {
  return matrix.columns / format.elements * (format.group_bytes() / format.group_blocks);
}

// Each of these formats has a scale, and then its levels.
class Unpacker {
 public:
  Unpacker(const PackedMatrix& matrix, const ir::BlockFormat& format, const Files& files)
      : matrix_(matrix),
        format_(format),
        is_plain_(format.decoder() == "FP8"),
        levels_(matrix.levels, matrix, is_plain_ ? format.elements : 1, files),
        scales_(matrix.scales, matrix, format.elements, files),
        zeros_(matrix.zeros, matrix, format.elements, files) {}

  void write_row(int64_t row, std::byte* to) {
    for (Numbers* each : {&levels_, &scales_, &zeros_}) each->go_to_row(row);
    for (int64_t block = 0; block < matrix_.columns / format_.elements; ++block) {
      write_scale(block, to);
      write_levels(block, to + format_.field_bytes[0]);
      to += format_.field_bytes[0] + format_.field_bytes[1];
    }
  }

 private:
  void write_scale(int64_t block, std::byte* to) const {
    if (format_.field_bytes[0] == 1) {
      *to = *scales_.at(block);
      return;
    }
    float scale = matrix_.scale_dtype == ir::DType::U8 ? std::ldexp(1.0F, scales_.small(block) - 127)
                                                       : load_float(matrix_.scale_dtype, scales_.at(block));
    if (matrix_.scales_divide) scale = 1 / scale;
    if (format_.field_bytes[0] == 2) return store_float(ir::DType::F16, scale, to);
    auto word = std::bit_cast<uint32_t>(scale);
    // INT4's zero point lies in the low bits of its scale.
    if (!is_plain_) {
      const uint32_t stored = matrix_.zeros.bits > 0 ? zeros_.small(block) : 0;
      word = (word & ~31U) | ((stored + matrix_.added_to_zeros) & ((1U << matrix_.levels.bits) - 1));
    }
    std::memcpy(to, &word, sizeof(word));
  }

  void write_levels(int64_t block, std::byte* to) const {
    const int64_t count = format_.elements;
    const int64_t first = block * count;
    if (is_plain_) {
      std::memcpy(to, levels_.at(block), count);
    } else if (format_.field_bytes[1] == count) {
      // Q8_0's are signed.
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<std::byte>(levels_.small(first + i) ^ 128);
    } else {
      // As GGUF has them: of each 32, the first 16 lie in the low bits.
      for (int64_t i = 0; i < count / 2; ++i) {
        const int64_t low = first + i + (i & ~15);
        to[i] = static_cast<std::byte>(levels_.small(low) | levels_.small(low + 16) << 4);
      }
    }
  }

  const PackedMatrix& matrix_;
  const ir::BlockFormat& format_;
  // Whether a block's levels are bytes that lie side by side.
  bool is_plain_;
  Numbers levels_;
  Numbers scales_;
  Numbers zeros_;
};

}  // namespace

int64_t offset_along(const plan::Axes& axes, int64_t index) {
  int64_t offset = 0;
  for (size_t axis = axes.size(); axis-- > 1; index /= axes[axis].first)
    offset += index % axes[axis].first * axes[axis].second;
  return axes.empty() ? 0 : offset + index * axes[0].second;
}

int64_t unpacked_bytes(std::span<const PackedMatrix> matrices, const ir::BlockFormat& format) {
  int64_t bytes = 0;
  for (const PackedMatrix& matrix : matrices) bytes += matrix.rows * row_bytes(matrix, format);
  return bytes;
}

Read unpacking(std::span<const PackedMatrix> matrices, const ir::BlockFormat& format, Files files) {
  return [matrices, &format, files = std::move(files)](int64_t from, std::span<std::byte> to) {
    for (const PackedMatrix& matrix : matrices) {
      const int64_t size = row_bytes(matrix, format);
      if (from < matrix.rows * size && !to.empty()) {
        Unpacker unpacker(matrix, format, files);
        std::vector<std::byte> row(size);
        while (from < matrix.rows * size && !to.empty()) {
          unpacker.write_row(from / size, row.data());
          const int64_t length = std::min<int64_t>(size - from % size, std::ssize(to));
          std::copy_n(row.begin() + from % size, length, to.begin());
          to = to.subspan(length);
          from += length;
        }
      }
      from -= matrix.rows * size;
    }
  };
}

}  // namespace torchwick::weights
