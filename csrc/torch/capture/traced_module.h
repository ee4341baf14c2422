#pragma once

#include <map>

#include "torch/capture/traced_function.h"

namespace torchwick::backend {

// A module whose weights are a model's own tensors. It does not keep those alive.
class TracedModule {
 public:
  // `named` has the tensors that the model has names for. It starts with the programs of a `saved` module, if given.
  explicit TracedModule(const std::map<std::string, at::Tensor>& named, std::string_view saved = {});

  const std::shared_ptr<runtime::LoadedModule>& loaded() const { return loaded_; }
  std::string name_weight(const c10::Storage& storage);
  // Throws if it has been freed.
  c10::Storage weight(const std::string& name);
  // A weight that `sources` lacks is stored as a constant. Throws if a source's files give other bytes than the
  // weight's.
  std::string save(const std::map<std::string, plan::Source>& sources);

 private:
  std::shared_ptr<runtime::LoadedModule> loaded_;
  Mutex mutex_;
  std::map<const void*, std::string> names_;
  std::map<std::string, c10::weak_intrusive_ptr<c10::StorageImpl>> weights_;
  // Those of a saved module.
  std::vector<c10::Storage> constants_;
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
