#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/expr.h"

namespace torchwick::plan {

// Binding 0 is the uniform block of parameters; storage buffers follow.
struct Shader {
  std::string name;
  std::string source;
  std::vector<bool> writable;
  bool uses_tensor_cores = false;
};

// Where kernels report bad data: the fault, then an index (two words) and the size that it missed.
constexpr ir::BufferId kFaultBuffer = -1;

struct Binding {
  ir::BufferId buffer;
  int64_t offset = 0;
  // Zero binds all of the buffer that one binding can hold.
  int64_t bytes = 0;
};

// Workgroups are laid out in rows of this many, since one dimension of a grid holds only 65,535.
constexpr int64_t kGridWidth = 32768;

// One plan serves a cache of any size. Its work was estimated for one of `bytes`, at this binding, and grows with that.
struct GrowingCache {
  size_t binding;
  int64_t bytes;
};

struct Dispatch {
  std::shared_ptr<const Shader> shader;
  std::vector<Binding> bindings;
  // The last two are the first workgroup to run and the one after the last. The runtime may run a few at a time.
  std::vector<uint32_t> parameters;
  int64_t workgroups;
  // An estimate of its time, as the f32 operations that a GPU could do in that time.
  int64_t work = 0;
  // Its time then says nothing of the GPU's speed.
  bool may_do_far_less = false;
  std::optional<GrowingCache> cache = {};
  // A binding that it reads in small pieces, and again and again. If that is in the host's memory, a copy is faster.
  std::optional<size_t> scattered_reads = {};
};

// Buffers are numbered with the graph's external ones first, in the graph's order, and the scratch buffers after them.
struct Plan {
  size_t argument_count = 0;
  std::vector<int64_t> scratch_bytes;
  std::vector<Dispatch> dispatches;
};

// The number of the binding through which a dispatch sees a buffer.
size_t binding_of(const Dispatch& dispatch, ir::BufferId buffer);
// `work` times `part` over `whole`. The product may not fit 64 bits.
int64_t scaled(int64_t work, int64_t part, int64_t whole);

std::string describe(const Dispatch& dispatch);
std::string describe(const Plan& plan);

}  // namespace torchwick::plan
