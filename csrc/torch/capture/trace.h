#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"
#include "torch/device/storage.h"

namespace torchwick::backend {

// Work that the host does between two nodes of a trace, such as an exchange with other processes.
struct HostCall {
  using Function = std::function<void(const at::Tensor& input, const at::Tensor& output)>;
  struct Operand {
    ir::BufferId buffer = 0;
    at::ScalarType dtype = at::kByte;
    std::vector<int64_t> sizes;
  };

  // Without one, the input is copied to the output, which is on another device.
  Function function = {};
  Operand input = {};
  Operand output = {};
  size_t nodes_before = 0;
  // A pause has no operands: the host does whatever it likes there.
  bool is_pause = false;
};

// The random numbers that a plan draws. Each run reserves `count` of them, and puts the seed and offset in `stream`.
struct Draws {
  at::Tensor stream;
  int64_t count = 0;
};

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

  bool captures() const { return unknown_ == Unknown::Capture; }
  ir::Graph& graph() { return graph_; }
  std::vector<HostCall>& host_calls() { return host_calls_; }
  Draws& draws() { return draws_; }
  // The first that it met. Only a trace that captures may meet others.
  std::optional<c10::Device> device() const { return device_; }
  // For the buffers of tensors. An op's own temporaries are not among them.
  const std::unordered_map<ir::BufferId, c10::Device>& devices() const { return devices_; }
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
  std::vector<HostCall> host_calls_;
  Draws draws_;
  std::optional<c10::Device> device_;
  std::unordered_map<ir::BufferId, c10::Device> devices_;
  std::vector<c10::Storage> inputs_;
  // By address, which is never used twice.
  std::unordered_map<const void*, ir::BufferId> buffers_;
};

}  // namespace torchwick::backend
