#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ir/dtype.h"

namespace torchwick::plan {

// Lays out a count of things: a count and a stride for each axis, with the outermost first.
using Axes = std::vector<std::pair<int64_t, int64_t>>;

// A number for each element of a matrix. Its strides count such numbers, and one of 0 repeats them over a tile.
struct Grid {
  int64_t address = 0;
  // None, if all its numbers are 0.
  int32_t bits = 0;
  Axes rows = {};
  Axes columns = {};

  bool operator==(const Grid&) const = default;
};

// A quantised matrix of a safetensors checkpoint, whose levels, scales and zero points lie apart.
struct PackedMatrix {
  int64_t rows = 0;
  int64_t columns = 0;
  Grid levels = {};
  Grid scales = {};
  Grid zeros = {};
  // A byte is an exponent, as in the MX formats.
  ir::DType scale_dtype = ir::DType::F32;
  bool scales_divide = false;
  // The sum wraps round as a level does.
  int32_t added_to_zeros = 0;

  bool operator==(const PackedMatrix&) const = default;
};

// How a weight is read from the user's own files. Without any, it is a constant, or else the caller binds it.
struct Source {
  // An address is a file's number times this, plus an offset in that file.
  static constexpr int64_t kFileSpan = int64_t{1} << 48;

  // What undoes a converter's change to each number.
  enum class Change : uint8_t { None, MinusOne, LogOfNegative };

  std::vector<std::filesystem::path> files = {};
  // It is made of equal pieces. They lie at each of `starts` in turn, and from there along `axes`.
  int64_t piece_bytes = 0;
  std::vector<int64_t> starts = {};
  Axes axes = {};
  // Or else of these, one below the other.
  std::vector<PackedMatrix> matrices = {};
  // Floats may have another dtype in the files than on the device.
  ir::DType stored = ir::DType::U8;
  ir::DType kept = ir::DType::U8;
  Change change = Change::None;
  // A constant's bytes, or the code book of a block format.
  std::string contents = {};

  bool operator==(const Source&) const = default;
};

}  // namespace torchwick::plan
