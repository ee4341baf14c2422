#include "kernels/attention/staging.h"

#include "base/arithmetic.h"

namespace torchwick::kernels {
namespace {

constexpr int kMostMatrixThreads = 256;
// Even a kernel that spills so much is better than none.
constexpr int64_t kMostResident = 1024;

// The registers that a thread can spare for its rows and their sums. Of the GPUs with large matrices, AMD's hold each
// operand twice.
int64_t resident_registers(const MatrixShape& shape, const Profile& profile) {
  if (has_few_registers(profile)) return 24;
  return shape.rows >= 16 && !shape.sets_subgroup_size ? 192 : 96;
}

}  // namespace

int threads_of(const MatrixTiling& tiling, const MatrixShape& shape) {
  const int64_t subgroups = tiling.rows / (tiling.bands * shape.rows) * tiling.slices * tiling.across;
  return static_cast<int>(subgroups * shape.subgroup_size);
}

std::optional<MatrixTiling> first_that_fits(std::span<const MatrixTiling> candidates, int64_t depth, int sides,
                                            const std::function<int64_t(const MatrixTiling&)>& bytes,
                                            const MatrixShape& shape, const Target& target) {
  for (int64_t registers = resident_registers(shape, target.profile); registers <= kMostResident; registers *= 2) {
    for (MatrixTiling tiling : candidates) {
      const int64_t elements = tiling.bands * shape.rows * depth / shape.subgroup_size;
      tiling.slices = next_power_of_two(ceil_div(elements / 2 + elements / tiling.across, registers));
      if (sides * threads_of(tiling, shape) > kMostMatrixThreads) continue;
      for (tiling.rounds = 1; tiling.rounds <= 2; ++tiling.rounds) {
        // Each row has bounds too.
        if (bytes(tiling) + 8 * tiling.rows + 64 <= target.capabilities.max_workgroup_bytes) return tiling;
      }
    }
  }
  return std::nullopt;
}

void define_slices(Hooks& hooks, const MatrixTiling& tiling, int64_t slice, const MatrixShape& shape) {
  hooks.define("BANDS", tiling.bands);
  hooks.define("SLICES", tiling.slices);
  hooks.define("ROUNDS", tiling.rounds);
  hooks.define("ROUND_MATRICES", slice / tiling.rounds / shape.depth);
}

}  // namespace torchwick::kernels
