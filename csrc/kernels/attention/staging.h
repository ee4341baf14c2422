#pragma once

#include "kernels/codegen/hooks.h"

// What the attention kernels on subgroup matrices share.
namespace torchwick::kernels {

// How subgroups share the rows that stay in their registers, and how many of the others they take at once.
struct MatrixTiling {
  int64_t rows;
  int64_t tile;
  int64_t bands = 1;
  int64_t slices = 1;
  int64_t rounds = 1;
  int64_t across = 1;
  int64_t ahead = 1;
};

// For attention_staging.wgsl. A slice has this length with its padding.
inline void define_slices(Hooks& hooks, const MatrixTiling& tiling, int64_t slice, const MatrixShape& shape) {
  hooks.define("BANDS", tiling.bands);
  hooks.define("SLICES", tiling.slices);
  hooks.define("ROUNDS", tiling.rounds);
  hooks.define("ROUND_MATRICES", slice / tiling.rounds / shape.depth);
}

inline int threads_of(const MatrixTiling& tiling, const MatrixShape& shape) {
  return static_cast<int>(tiling.rows / (tiling.bands * shape.rows) * tiling.slices * tiling.across *
                          shape.subgroup_size);
}

// Rows of halves in workgroup memory, each with its padding.
inline int64_t staged_bytes(int64_t rows, int64_t halves) { return rows * (2 * halves + 16); }

inline bool has_few_registers(const Profile& profile) { return profile.attention_rows < 8; }

// The registers that a thread can spare for the sums of outputs.
inline int64_t output_registers(const Profile& profile) { return has_few_registers(profile) ? 16 : 64; }

// The subgroups that must share a matrix of rows, for their sums to stay in registers.
inline int64_t slices_for(int64_t depth, const MatrixShape& shape, const Profile& profile) {
  return next_power_of_two(ceil_div(shape.rows * depth / shape.subgroup_size, output_registers(profile)));
}

}  // namespace torchwick::kernels
