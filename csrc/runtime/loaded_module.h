#pragma once

#include "plan/module.h"
#include "runtime/runtime.h"

namespace torchwick::runtime {

struct LoadedProgram {
  std::shared_ptr<const plan::Program> program;
  // By stage, and then by part.
  std::vector<std::vector<std::shared_ptr<const Executable>>> executables;
};

// A module whose plans get their pipelines when they are first run. Threads may share it, and each runs it through an
// Instance of its own.
class LoadedModule {
 public:
  explicit LoadedModule(plan::Module module = {}) : module_(std::move(module)) {}

  // `buffers` describe the program's arguments, in order.
  void add(const std::string& name, plan::Program program, std::span<const plan::Buffer> buffers);
  bool has(std::string_view name) const;
  // Of these programs at once, on all cores. Other threads may use the device meanwhile.
  void build_shaders(std::span<const std::string> programs) const;
  // Null if there is none.
  std::shared_ptr<const LoadedProgram> program(std::string_view name) const;
  const plan::Buffer& buffer(const std::string& name) const;
  plan::Module contents() const;

 private:
  mutable Mutex mutex_;
  plan::Module module_;
  mutable std::map<std::string, std::shared_ptr<const LoadedProgram>, std::less<>> loaded_;
};

}  // namespace torchwick::runtime
