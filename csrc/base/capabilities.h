#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/arithmetic.h"

namespace torchwick {

// From best to worst.
enum class AdapterKind : uint8_t { Discrete, Integrated, Other, Software };

// What tensor cores do in one step: a subgroup multiplies (rows x depth) by (depth x columns), into f32 sums.
struct MatrixShape {
  int rows;
  int columns;
  int depth;
  // Otherwise they are f16.
  bool f32_operands;
  int subgroup_size;
  // Whether a shader must ask for that size.
  bool sets_subgroup_size = false;
  // Plain WGSL stands in, so that tests can run the shapes of other GPUs.
  bool is_emulated = false;
};

// What kernels may assume of a device. The defaults are the WebGPU specification's.
struct Capabilities {
  AdapterKind kind = AdapterKind::Discrete;
  int64_t max_buffer_bytes = 256 * kMiB;
  int64_t max_binding_bytes = 128 * kMiB;
  int max_storage_buffers = 8;
  int64_t max_workgroup_bytes = 16 * kKiB;
  int max_workgroup_threads = 256;
  // Every so many threads, in the order of their indices, share a subgroup. 1 without the subgroup feature.
  int min_subgroup_size = 1;
  std::optional<MatrixShape> matrices = {};
  // Whether dot4I8Packed is one instruction. WGSL has it everywhere, but emulated it is slower than floats.
  bool has_byte_products = false;

  // Most GPUs have these, but only a probe can tell.
  // unpack2x16float is exact for subnormals, infinities and NaN too.
  bool has_exact_halves = false;
  // fma rounds once, and infinities compare as they should.
  bool has_ieee_math = false;
  // Makes unpack2x16float flush subnormals, as WGSL allows, for tests.
  bool emulates_flushing = false;

  // Memory larger than one buffer is several, which overlap by this much. So any range this long lies in one of them.
  int64_t segment_overlap() const;
  // The longest range of memory of this size that one binding can hold.
  int64_t longest_window(int64_t bytes) const;
};

// The coarsest offset alignment that the specification lets a device demand.
constexpr int64_t kBindingAlignment = 256;

inline int64_t Capabilities::segment_overlap() const {
  return std::min(max_binding_bytes, round_up(max_buffer_bytes / 16, kBindingAlignment));
}

inline int64_t Capabilities::longest_window(int64_t bytes) const {
  return bytes > max_buffer_bytes ? segment_overlap() : max_binding_bytes;
}

}  // namespace torchwick
