#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "kernels/codegen/wgsl_text.h"
#include "kernels/target.h"
#include "plan/plan.h"

namespace torchwick::kernels {

// A buffer as a shader sees it: an array whose items are `words` words long.
struct BoundBuffer {
  std::string name;
  int words;
  bool atomic;
  // The dtype in memory, which is wider than the load's in a wide buffer.
  ir::DType stored;
  // The element at the start of the binding.
  int64_t base;
  // Where each workgroup holds its own part of the buffer: the elements in a part.
  int64_t own_elements = 0;
};

// Gathers what specialises a skeleton. Defines and code select the shader; parameters only fill its uniform block.
class DispatchBuilder {
 public:
  DispatchBuilder(const ir::Graph& graph, const Target& target, std::vector<std::string_view> skeletons, int threads);

  void define(std::string name, int64_t value) { defines_[std::move(name)] = value; }
  int64_t defined(const std::string& name) const { return defines_.at(name); }
  void add_code(std::string_view code) { code_ += code; }
  void add_parameter(std::string_view name, int64_t value);
  // Returns the WGSL that reads the value.
  std::string add_parameter(int64_t value);

  // Adds the functions of f16.wgsl, which a device with matrices of this shape can run.
  void use_halves(const MatrixShape& shape);
  // Adds those too, and the types of matrices.wgsl. `run` then takes the subgroup's number too.
  void use_matrices(const MatrixShape& shape);

  // For a shader whose sizes never vary: they become constants, and dividing by them is then cheap.
  void fix_sizes() { sizes_fixed_ = true; }
  std::string add_size(int64_t value);
  // The same for the inner dimensions of the hooks that follow. A short kernel spends its time on fetching its code,
  // and a division by a parameter is twenty instructions.
  void fix_divisors(bool fixed) { divisors_fixed_ = fixed; }
  std::string add_divisor(int64_t value);
  // These temporaries get no binding. Each of the workgroups uses only its own, equal part of them.
  void keep_in_workgroup(std::span<const ir::BufferId> buffers, int64_t workgroups);

  // While this is on, a read takes its buffer's binding of any width: slower, but it never needs one more.
  void share_bindings(bool share) { share_bindings_ = share; }

  const ir::BlockFormat* format_of(const ir::Term& load) const { return graph_.buffers[load.buffer].format; }
  ir::DType stored_type(const ir::Term& access) const;
  // WebGPU lets a written buffer be bound only once, so this must come before any read of it, which then shares it.
  BoundBuffer bind_for_writing(const ir::Term& place, int words, bool atomic);
  BoundBuffer bind_for_reading(const ir::Term& load, int words);
  // The name is the suffix of the functions of blocks.wgsl.
  BoundBuffer bind_blocks(const ir::Term& load);

  plan::Dispatch finish(std::string name, int64_t workgroups);

 private:
  struct Entry {
    plan::Binding range;
    int words;
    bool atomic;
    bool writable;
  };

  struct Local {
    ir::BufferId buffer;
    int64_t bytes;
    bool atomic;
  };

  BoundBuffer bound(const Local& local, const ir::Term& access) const;
  plan::Binding window(const ir::Term& access) const;
  BoundBuffer bound(size_t entry, const ir::Term& access) const;
  std::string declarations() const;
  plan::Shader assemble(std::string name, const std::string& declared) const;

  const ir::Graph& graph_;
  const Target& target_;
  std::vector<std::string_view> skeletons_;
  Defines defines_;
  std::string directives_;
  std::string code_;
  std::string fields_;
  std::vector<uint32_t> parameters_;
  std::vector<Entry> entries_;
  std::vector<Local> locals_;
  bool uses_tensor_cores_ = false;
  bool sizes_fixed_ = false;
  bool divisors_fixed_ = false;
  bool share_bindings_ = false;
};

// The bytes that a binding needs to hold `access`, wherever it starts.
int64_t window_bytes(const ir::Term& access, const ir::Buffer& buffer);

}  // namespace torchwick::kernels
