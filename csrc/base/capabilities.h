#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace torchwick {

// What kernels may assume of a device. The defaults are the WebGPU specification's.
struct Capabilities {
  int64_t max_buffer_bytes = 256 * kMiB;
  int64_t max_binding_bytes = 128 * kMiB;
  int max_storage_buffers = 8;
  int64_t max_workgroup_bytes = 16 * kKiB;
  // The narrowest subgroup that the device may run; 1 without the subgroup feature.
  int min_subgroup_size = 1;
  // The side of the subgroup matrices that multiply f16 into f32 sums; 0 without them. With them, every subgroup is
  // `min_subgroup_size` wide.
  int matrix_size = 0;
  // A CPU runs a workgroup's threads in turns, so kernels without barriers suit it best.
  bool software = false;
};

// The coarsest offset alignment that the specification lets a device demand.
constexpr int64_t kBindingAlignment = 256;

}  // namespace torchwick
