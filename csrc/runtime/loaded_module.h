#pragma once

#include "plan/module.h"
#include "runtime/runtime.h"

namespace torchwick::runtime {

struct LoadedProgram {
  std::shared_ptr<const plan::Program> program;
  // By stage, and then by part.
  std::vector<std::vector<std::shared_ptr<const Executable>>> executables;
};

// A module whose plans have their pipelines. Threads may share it, and each runs it through an Instance of its own.
class LoadedModule {
 public:
  LoadedModule() = default;
  // Also reads each weight from its source.
  explicit LoadedModule(const std::filesystem::path& path);

  // `buffers` describe the program's arguments, in order.
  void add(const std::string& name, plan::Program program, std::span<const plan::Buffer> buffers);
  // Null if there is none.
  std::shared_ptr<const LoadedProgram> program(std::string_view name) const;
  const plan::Buffer& buffer(const std::string& name) const;
  // Null unless it was read from its source.
  Memory* weight(std::string_view name) const;
  plan::Module contents() const;

 private:
  void load(const std::string& name, std::shared_ptr<const plan::Program> program);

  mutable Mutex mutex_;
  plan::Module module_;
  std::map<std::string, std::shared_ptr<const LoadedProgram>, std::less<>> programs_;
  std::map<std::string, Block, std::less<>> weights_;
};

}  // namespace torchwick::runtime
