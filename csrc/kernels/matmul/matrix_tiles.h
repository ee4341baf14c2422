#pragma once

#include <optional>

#include "kernels/matmul/tiles.h"

// Chooses a tile for the matmul on subgroup matrices, and its splits. A split changes the order of a sum, so timing
// cannot choose it.
namespace torchwick::kernels {

constexpr int64_t kTallestStagedTile = 128;

struct MatrixWork {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  // The operands that are turned from other floats into f16 as they are staged.
  int converted;
  int64_t fewest_splits;
  int64_t most_splits;
  // Whether halve_rows.wgsl has prepared the left operand, and no subgroup matrix of it spans two of the batch.
  bool can_stream = false;
  bool runs_along_depth = false;
  bool has_quantized_weights = false;
};

struct MatrixTiling {
  Tile tile;
  int64_t splits;
};

// By an estimate of the time, which follows the waves that the workgroups make. None if no tile fits the workgroup
// memory.
std::optional<MatrixTiling> choose_matrix_tiling(const MatrixWork& work, const Target& target);

}  // namespace torchwick::kernels
