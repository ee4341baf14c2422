#pragma once

#include <map>

#include "torch/capture/traced_function.h"

namespace torchwick::backend {

// A module whose weights are a model's own tensors. It does not keep those alive.
class TracedModule {
 public:
  // By the address of its storage, the name of each tensor that the model has one for.
  explicit TracedModule(std::map<uintptr_t, std::string> names);
  // A saved one has weights of its own.
  explicit TracedModule(const std::filesystem::path& path);

  const std::shared_ptr<runtime::LoadedModule>& loaded() const { return loaded_; }
  std::string name_weight(const c10::Storage& storage);
  // Throws if it has been freed.
  c10::Storage weight(const std::string& name);
  // Writes the weights into a second file beside it.
  void save(const std::filesystem::path& path);

 private:
  std::shared_ptr<runtime::LoadedModule> loaded_;
  Mutex mutex_;
  std::map<uintptr_t, std::string> names_;
  std::map<std::string, c10::weak_intrusive_ptr<c10::StorageImpl>> weights_;
};

// A traced module with tensors for its variables. It keeps those alive, and the weights that it has used.
class TracedInstance {
 public:
  TracedInstance(std::shared_ptr<TracedModule> module, c10::Device device);
  TracedInstance(const TracedInstance&) = delete;
  TracedInstance& operator=(const TracedInstance&) = delete;

  runtime::Instance& instance() { return instance_; }
  // The variable is the tensor's whole storage.
  void bind(const std::string& name, const at::Tensor& tensor, bool may_grow);
  void unbind(const std::string& name);
  // Adds a program. `function` gets its input, as int32. Any tensor that it uses and that is not bound is a weight.
  // With `sizes_vary`, this also builds the shaders of other sizes.
  void trace(const std::string& name, const std::function<void(at::Tensor)>& function, int64_t input_words,
             const engine::Options& options, bool sizes_vary);

 private:
  struct Variable {
    c10::Storage storage;
    plan::BufferType type;
  };

  runtime::Instance::Bound find_weight(const std::string& name);

  std::shared_ptr<TracedModule> module_;
  c10::Device device_;
  std::map<std::string, Variable> variables_;
  std::vector<c10::Storage> weights_;
  runtime::Instance instance_;
};

}  // namespace torchwick::backend
