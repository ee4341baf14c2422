#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "kernels/codegen/hooks.h"

// What the attention kernels on subgroup matrices share.
namespace torchwick::kernels {

// How subgroups share the rows that stay in their registers, and how many of the others they take at once.
struct MatrixTiling {
  int64_t rows;
  int64_t tile;
  int64_t bands = 1;
  int64_t across = 1;
  // These follow from the size of a head.
  int64_t slices = 1;
  int64_t rounds = 1;
};

inline bool has_few_registers(const Profile& profile) { return profile.attention_rows < 8; }

// Rows of halves in workgroup memory, each with its padding.
inline int64_t staged_bytes(int64_t rows, int64_t halves) { return rows * (2 * halves + 16); }

int threads_of(const MatrixTiling& tiling, const MatrixShape& shape);

// The first of `candidates` that can be sliced to keep heads of `depth` in registers, and whose `bytes` then fit a
// workgroup. It has `sides` times the threads of a tiling.
std::optional<MatrixTiling> first_that_fits(std::span<const MatrixTiling> candidates, int64_t depth, int sides,
                                            const std::function<int64_t(const MatrixTiling&)>& bytes,
                                            const MatrixShape& shape, const Target& target);

// For attention_staging.wgsl. A slice has this length with its padding.
void define_slices(Hooks& hooks, const MatrixTiling& tiling, int64_t slice, const MatrixShape& shape);

}  // namespace torchwick::kernels
