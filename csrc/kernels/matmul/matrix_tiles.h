#pragma once

#include <optional>

#include "kernels/matmul/tiles.h"

// Chooses a tile for the matmul on subgroup matrices, and its splits. A split changes the order of a sum, so timing
// cannot choose it.
namespace torchwick::kernels {

struct MatrixWork {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  // The operands that are turned from other floats into f16 as they are staged.
  int converted;
  int64_t fewest_splits;
  int64_t most_splits;
};

struct MatrixTiling {
  Tile tile;
  int64_t splits;
};

// Both return none if no tile fits the workgroup memory.

// For a class of rows up to 512. Loading and converting the weights bounds such a matmul, so it wants as many threads
// as there may be, in many workgroups.
std::optional<Tile> tile_for_short_matmul(int64_t rows, bool is_indexed, const Capabilities& capabilities);
// By an estimate of the time, which follows the waves that the workgroups make.
std::optional<MatrixTiling> choose_matrix_tiling(const MatrixWork& work, const Target& target);

}  // namespace torchwick::kernels
