#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "kernels/target.h"
#include "plan/plan.h"

// The shapes in which the tiled kernels cover a product.
namespace torchwick::kernels {

// Kernels are chosen for the first of these that holds the rows, so that few shaders serve every length.
constexpr std::array<int64_t, 6> kRowClasses = {16, 32, 64, 192, 512, 2048};

int64_t row_class(int64_t rows, const Target& target);

// What one workgroup computes, and the depth that it takes at once.
struct Tile {
  int64_t rows;
  int64_t columns;
  int64_t step;
  // The share of a thread, in quads; or with subgroup matrices, that of a subgroup, in matrices.
  int64_t rows_each;
  int64_t columns_each;
};

// Those of the plain kernel that fit the device. The first suits any.
std::vector<Tile> tiles_for(const Capabilities& capabilities);
// Changes whenever the tiles or their kernel do.
std::string describe_tiles();
// For each of `tiles_for`, a product with these dimensions, or an empty plan if the tile has more rows than that.
// Both operands are argument 0, and every row of the results overwrites argument 1.
std::vector<plan::Plan> tile_trials(std::vector<int64_t> dims, const Capabilities& capabilities);

}  // namespace torchwick::kernels
