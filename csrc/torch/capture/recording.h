#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "engine/engine.h"
#include "generate/decode_loop.h"
#include "torch/capture/schedule.h"
#include "torch/capture/trace.h"

namespace torchwick::backend {

// The ops that a function ran, as one plan, or more if it called the host or used several devices. Its results are
// whatever it wrote to tensors that already existed. A run may swap the `arguments` for others of the same layout, or
// for paged caches of any size. Other tensors that it used, such as weights, stay bound, but are not kept alive.
class Recording {
 public:
  // With `sizes_vary`, it also builds the shaders of other sizes.
  Recording(const std::function<void()>& function, const std::vector<at::Tensor>& arguments, bool sizes_vary,
            const engine::Options& options);

  void run(const std::vector<at::Tensor>& arguments, runtime::Submit when) const;
  // For a loop to run. It keeps alive the storages that it uses, but not the recording.
  generate::Work as_work(const std::vector<at::Tensor>& arguments) const;

 private:
  struct Part {
    c10::Device device;
    std::shared_ptr<const runtime::Executable> executable;
    std::vector<ir::BufferId> arguments;
  };

  struct Temporary {
    ir::BufferId buffer;
    int64_t bytes;
    c10::Device device;
  };

  struct Stage {
    // One for each device that has work.
    std::vector<Part> parts;
    // These follow the parts.
    std::vector<HostCall> calls;
    // Temporaries that outlast a stage are storages: made before the first that uses them, and dropped after the last.
    std::vector<Temporary> made;
    std::vector<ir::BufferId> dropped;
  };

  void add_stages(const ir::Graph& graph, Schedule schedule, bool sizes_vary, const engine::Options& options);
  // By buffer.
  std::vector<c10::Storage> bind(const std::vector<at::Tensor>& arguments) const;
  void run_stages(std::vector<c10::Storage> storages, runtime::Submit when) const;

  c10::Device device_;
  size_t buffer_count_ = 0;
  std::vector<Stage> stages_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> captured_;
  // The buffer and the size of each argument, and then of each captured storage.
  std::vector<std::pair<ir::BufferId, size_t>> inputs_;
};

// Traces `function`, and neither compiles nor runs what it did.
void dry_run(const std::function<void()>& function);

// Has `function` fill a tensor of `sizes` from `input`. Under a trace, that happens in each run of the recording.
at::Tensor call_on_host(HostCall::Function function, const at::Tensor& input, at::IntArrayRef sizes);
// Under a trace: a copy on another device, which each run of the recording makes through the host.
at::Tensor sent_to(c10::Device device, const at::Tensor& input);

}  // namespace torchwick::backend
