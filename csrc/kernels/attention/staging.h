#pragma once

#include "kernels/target.h"

// What the attention kernels on subgroup matrices share.
namespace torchwick::kernels {

constexpr int kMostMatrixThreads = 256;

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
