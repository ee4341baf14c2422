#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"
#include "torch/storage.h"

namespace torchwick::backend {

// While one lives, this thread's ops add their nodes to its graph and do not run, and new tensors get no memory.
class Trace {
 public:
  // What to do on meeting memory that is not an input.
  enum class Unknown : uint8_t { Refuse, Capture };

  explicit Trace(Unknown unknown);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  static Trace* active();

  ir::Graph& graph() { return graph_; }
  std::optional<c10::Device> device() const { return device_; }
  // In the order of their buffers.
  const std::vector<c10::Storage>& inputs() const { return inputs_; }

  // These take storages that are not empty.
  void stand_in_for(const Allocation& allocation, c10::Device device);
  ir::BufferId add_input(const c10::Storage& storage);
  ir::BufferId buffer_of(const c10::Storage& storage);

 private:
  ir::BufferId add_buffer(const Allocation& allocation, c10::Device device, bool external);

  Unknown unknown_;
  ir::Graph graph_;
  std::optional<c10::Device> device_;
  std::vector<c10::Storage> inputs_;
  // By address, which is never used twice.
  std::unordered_map<const void*, ir::BufferId> buffers_;
};

}  // namespace torchwick::backend
