#pragma once

#include <array>

#include "kernels/target.h"

// The shapes in which the tiled kernels cover a matmul.
namespace torchwick::kernels {

// Kernels are chosen for the first of these that holds the rows, so that few shaders serve every length.
constexpr std::array<int64_t, 6> kRowClasses = {16, 32, 64, 192, 512, 2048};

int64_t row_class(int64_t rows, const Target& target);

enum class LeftLoads : uint8_t { Staged, Late, Early };

// What one workgroup computes, and the depth that it takes at once.
struct Tile {
  int64_t rows;
  int64_t columns;
  int64_t step;
  // The share of a thread: in quads, or for bytes in outputs. With subgroup matrices, a subgroup's, in matrices.
  int64_t rows_each;
  int64_t columns_each;
  // The others are for subgroup matrices, and the legend of matmul_matrices.wgsl explains them.
  LeftLoads left = LeftLoads::Staged;
  int64_t parts = 1;

  bool stages_left() const { return left == LeftLoads::Staged; }
};

// The tile of the plain kernel for `batch` matmuls with outputs of this shape. Every tile adds in the same order.
Tile fastest_tile(int64_t batch, int64_t rows, int64_t columns, const Target& target);

}  // namespace torchwick::kernels
