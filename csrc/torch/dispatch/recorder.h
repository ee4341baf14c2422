#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "ir/graph.h"
#include "torch/device/storage.h"

namespace torchwick::backend {

// A dtype that the device can only store has none; `dtype_of` then throws Unsupported.
std::optional<ir::DType> find_dtype(at::ScalarType type);
ir::DType dtype_of(at::ScalarType type);
inline ir::DType dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }
// The value, converted to `dtype` as PyTorch converts scalar operands.
ir::Expr scalar(const at::Scalar& value, ir::DType dtype);
inline ir::Expr real(double value) { return ir::constant(static_cast<float>(value)); }
// The i32 coordinate along `dim` of each element of `shape`.
ir::Expr coordinate(at::IntArrayRef shape, int64_t dim);

// Collects the nodes of one ATen op. They run as a plan of their own, or join the graph of an active trace.
class Recorder {
 public:
  // The result is a load, which also serves as the place of a store.
  ir::Expr view(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                std::optional<ir::DType> dtype = std::nullopt);
  ir::Expr read(const at::Tensor& tensor) { return view(tensor, tensor.sizes(), tensor.strides()); }
  // Broadcasts. A scalar on the CPU becomes a constant.
  ir::Expr read(const at::Tensor& tensor, at::IntArrayRef shape, std::optional<ir::DType> dtype = std::nullopt);

  ir::Expr temporary(ir::DType dtype, int64_t count) { return graph().add_temporary(dtype, count); }
  void add(ir::Node node);
  void store(const ir::Expr& place, const ir::Expr& value, const ir::Expr& guard = {});
  // The one way to change a quantised tensor. `place` is made of whole blocks.
  void store_blocks(const ir::Expr& place, const ir::Expr& value);
  void write(const at::Tensor& tensor, const ir::Expr& value) { store(read(tensor), value); }
  // A temporary that holds `value`, which can then be read at computed places.
  ir::Expr stored(const ir::Expr& value, int64_t count);
  // Folds `rows` rows of `length` elements into a temporary.
  ir::Expr reduce(ir::Op combine, const ir::Expr& value, int64_t rows, int64_t length);

  // Leaves the recorder empty.
  void run();

 private:
  ir::Graph& graph();
  ir::BufferId buffer_of(const at::Tensor& tensor);

  ir::Graph own_graph_;
  std::optional<c10::Device> device_;
  // Keeps alive the storages of tensors that an op makes and drops before it runs.
  std::vector<std::pair<c10::Storage, ir::BufferId>> storages_;
};

// Whether `torch.set_float32_matmul_precision` allows less than f32.
bool may_round_matmuls();

}  // namespace torchwick::backend
