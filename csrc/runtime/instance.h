#pragma once

#include <optional>

#include "runtime/loaded_module.h"

namespace torchwick::runtime {

// A module with memory for its buffers. It serves one thread at a time.
class Instance {
 public:
  struct Bound {
    Memory* memory;
    plan::BufferType type;
    int device;
  };

  // Gives the weights that have not been bound. Their memory must outlast the instance.
  using FindWeight = std::function<Bound(const std::string& name)>;

  // A program's inputs go to `device`.
  Instance(std::shared_ptr<const LoadedModule> module, int device, FindWeight find_weight = {});
  Instance(Instance&&) = default;

  Runtime& runtime() const { return runtime_; }
  // Its dtype and size are checked when a program first needs it.
  void bind(const std::string& name, const Bound& bound);
  void unbind(const std::string& name);
  const Bound& bound(std::string_view name) const;

  bool has(std::string_view program) const { return ready_.contains(program) || module_->has(program); }
  // Allocates a program's input now, so that a server's memory does not grow once it has warmed up.
  void prepare(std::string_view program, int use = 0);
  // Queues a program, to its end or to its pause. The input is uploaded only if it differs from that of the last run
  // with the same `use`.
  void run(std::string_view program, std::span<const std::byte> input, Submit when = Submit::Early, int use = 0);
  // By program, how often it has been run.
  std::map<std::string, int64_t> runs() const;
  // Queues the rest of the program that has paused, if there is one.
  void resume(Submit when = Submit::Early);
  // Drops that rest.
  void abandon() { paused_.reset(); }

 private:
  // The same memory in each run, so that the runtime finds the bind groups and commands of the last.
  struct Input {
    Block memory;
    std::vector<std::byte> held;
  };

  struct Ready {
    std::shared_ptr<const LoadedProgram> loaded;
    // Empty until they have been looked up. The input's is null.
    std::vector<Memory*> arguments = {};
    std::map<int, Input> inputs = {};
    int64_t runs = 0;
  };

  struct Run {
    std::shared_ptr<const LoadedProgram> loaded;
    std::vector<Memory*> buffers;
    std::map<int, Block> temporaries = {};
    size_t stage = 0;
  };

  Ready& find(std::string_view program);
  Ready& ready(std::string_view program);
  Input& input_of(Ready& ready, int use);
  Memory* checked(const std::string& name);
  void go_on(Run run, Submit when);

  std::shared_ptr<const LoadedModule> module_;
  Runtime& runtime_;
  FindWeight find_weight_;
  std::map<std::string, Bound, std::less<>> bound_;
  std::map<std::string, Ready, std::less<>> ready_;
  std::optional<Run> paused_;
};

}  // namespace torchwick::runtime
