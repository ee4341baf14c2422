#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "generate/decode_loop.h"
#include "torch/trace.h"

namespace torchwick::backend {

// The ops that a function ran, as one plan, or one more for each host call. Its results are whatever it wrote to
// tensors that already existed. A run may swap the `arguments` for others of the same layout, or for paged caches of
// any size. Other tensors that it used, such as weights, stay bound, but are not kept alive.
class Recording {
 public:
  Recording(const std::function<void()>& function, const std::vector<at::Tensor>& arguments, bool sizes_vary);

  void run(const std::vector<at::Tensor>& arguments) const;
  // For a loop to run, with these arguments first. The storages that it uses are added to `held`.
  generate::Work as_work(const std::vector<at::Tensor>& arguments, std::vector<c10::Storage>& held) const;

 private:
  struct Stage {
    std::shared_ptr<const runtime::Executable> executable;
    std::vector<ir::BufferId> arguments;
    // Temporaries that outlast a stage are storages: made before the first that uses them, and dropped after the last.
    std::vector<std::pair<ir::BufferId, int64_t>> made;
    std::vector<ir::BufferId> dropped;
  };

  void add_stages(const ir::Graph& graph, bool sizes_vary);
  // By buffer.
  std::vector<c10::Storage> bind(const std::vector<at::Tensor>& arguments) const;
  static std::vector<runtime::Memory*> memory_for(const Stage& stage, const std::vector<c10::Storage>& storages);

  c10::Device device_;
  size_t buffer_count_ = 0;
  std::vector<Stage> stages_;
  // One follows each stage but the last.
  std::vector<HostCall> calls_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> captured_;
  // The buffer and the size of each argument, and then of each captured storage.
  std::vector<std::pair<ir::BufferId, size_t>> inputs_;
};

// Has `function` fill a tensor of `sizes` from `input`. Under a trace, that happens in each run of the recording.
at::Tensor call_on_host(HostCall::Function function, const at::Tensor& input, at::IntArrayRef sizes);

}  // namespace torchwick::backend
