#pragma once

#include <optional>
#include <unordered_map>

#include "ir/graph.h"
#include "torch/storage.h"

namespace torchwick::backend {

// While one lives, this thread's ops add their nodes to its graph and do not run, and new tensors get no memory.
class Trace {
 public:
  Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  static Trace* active();

  ir::Graph& graph() { return graph_; }
  std::optional<c10::Device> device() const { return device_; }

  ir::BufferId add_buffer(int64_t bytes, c10::Device device);
  ir::BufferId add_input(const Allocation& allocation, c10::Device device);
  ir::BufferId buffer_of(const Allocation& allocation) const;

 private:
  ir::Graph graph_;
  std::optional<c10::Device> device_;
  std::unordered_map<const Allocation*, ir::BufferId> inputs_;
};

}  // namespace torchwick::backend
