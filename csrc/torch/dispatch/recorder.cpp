#include "torch/dispatch/recorder.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>

#include "engine/engine.h"
#include "torch/capture/trace.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

using ir::DType;

constexpr int64_t kMostElements = (int64_t{1} << 31) - 1;

}  // namespace

std::optional<DType> find_dtype(at::ScalarType type) {
  switch (type) {
    case at::kFloat: return DType::F32;
    case at::kBFloat16: return DType::BF16;
    case at::kHalf: return DType::F16;
    case at::kLong: return DType::I64;
    case at::kInt: return DType::I32;
    case at::kShort: return DType::I16;
    case at::kChar: return DType::I8;
    case at::kByte: return DType::U8;
    case at::kBool: return DType::Bool;
    default: return std::nullopt;
  }
}

DType dtype_of(at::ScalarType type) {
  const std::optional<DType> dtype = find_dtype(type);
  if (!dtype) fail<Unsupported>("for {} tensors", c10::toString(type));
  return *dtype;
}

ir::Expr scalar(const at::Scalar& value, DType dtype) {
  if (value.isComplex()) fail<Unsupported>("for complex scalars");
  if (is_float(dtype)) return cast(ir::constant(static_cast<float>(value.toDouble())), dtype);
  return ir::constant(dtype == DType::Bool ? static_cast<int64_t>(value.toBool()) : value.toLong(), dtype);
}

ir::Expr coordinate(at::IntArrayRef shape, int64_t dim) {
  at::DimVector strides(shape.size(), 0);
  if (!shape.empty()) strides[dim] = 1;
  return ir::position(ir::Layout::strided(shape, strides));
}

ir::Graph& Recorder::graph() {
  Trace* trace = Trace::active();
  return trace != nullptr ? trace->graph() : own_graph_;
}

ir::BufferId Recorder::buffer_of(const at::Tensor& tensor) {
  if (!on_webgpu(tensor) || device_.value_or(tensor.device()) != tensor.device()) {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ",
                device_.value_or(c10::Device(kWebGpu, current_device())), " and ", tensor.device(), "!");
  }
  device_ = tensor.device();

  const Allocation* allocation = allocation_of(tensor.storage());
  if (allocation == nullptr) return graph().add_buffer(0, false);
  if (Trace* trace = Trace::active()) return trace->buffer_of(tensor.storage());
  check_has_memory(*allocation);
  for (const auto& [storage, id] : storages_) {
    if (storage.is_alias_of(tensor.storage())) return id;
  }
  const ir::BufferId id = own_graph_.add_buffer(allocation->stored_bytes(), true, allocation->format);
  return storages_.emplace_back(tensor.storage(), id).second;
}

ir::Expr Recorder::view(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<DType> dtype) {
  const DType type = dtype ? *dtype : dtype_of(tensor);
  ir::Expr load = ir::load(buffer_of(tensor), type, ir::Layout::strided(sizes, strides, tensor.storage_offset()));
  if (tensor.numel() == 0 || load->count() == 0) return load;
  TORCH_CHECK(tensor.numel() <= kMostElements && load->index[0].last_position() <= kMostElements,
              "webgpu kernels take tensors of up to 2^31 - 1 elements, and this one has shape ", tensor.sizes(),
              "; split it");
  const Allocation* allocation = allocation_of(tensor.storage());
  TORCH_CHECK(allocation != nullptr && load->end_byte() <= allocation->bytes,
              "the tensor reaches past the end of its storage");
  TORCH_CHECK(allocation->format == nullptr || find_dtype(allocation->decoded) == type,
              "quantised weights cannot be viewed as another dtype; clone() the tensor to expand it");
  return load;
}

ir::Expr Recorder::read(const at::Tensor& tensor, at::IntArrayRef shape, std::optional<DType> dtype) {
  if (tensor.dim() == 0 && tensor.is_cpu()) return scalar(tensor.item(), dtype ? *dtype : dtype_of(tensor));
  if (tensor.sizes() == shape) return view(tensor, shape, tensor.strides(), dtype);
  TORCH_CHECK(at::is_expandable_to(tensor.sizes(), shape), "a tensor of shape ", tensor.sizes(),
              " cannot be broadcast to shape ", shape);
  return view(tensor, shape, at::inferExpandGeometry_dimvector(tensor.sizes(), tensor.strides(), shape).strides, dtype);
}

void Recorder::add(ir::Node node) {
  for (const ir::Store& store : node.stores) {
    TORCH_CHECK(!store.place || graph().buffers[store.place->buffer].format == nullptr, kReadOnly);
  }
  node.may_round =
      (node.family == ir::Family::Matmul || node.family == ir::Family::Attention || !node.slides.empty()) &&
      may_round_matmuls();
  if (node.stores[0].place->count() > 0) graph().nodes.push_back(std::move(node));
}

void Recorder::store(const ir::Expr& place, const ir::Expr& value, const ir::Expr& guard) {
  add(ir::map({place, cast(value, place->dtype), guard}));
}

void Recorder::store_blocks(const ir::Expr& place, const ir::Expr& value) {
  if (place->count() > 0) graph().nodes.push_back(ir::map({place, cast(value, place->dtype)}));
}

ir::Expr Recorder::stored(const ir::Expr& value, int64_t count) {
  ir::Expr place = temporary(value->dtype, count);
  store(place, value);
  return place;
}

ir::Expr Recorder::reduce(ir::Op combine, const ir::Expr& value, int64_t rows, int64_t length) {
  const DType dtype = compute_type(value->dtype);
  ir::Expr total = temporary(dtype, rows);
  if (length <= 1) {
    store(total, length == 0 ? identity_of(combine, dtype) : value);
  } else {
    add({.family = ir::Family::Reduce,
         .dims = {rows, length},
         .inputs = {value},
         .stores = {{total, ir::result(0, dtype)}},
         .combine = combine});
  }
  return total;
}

bool may_round_matmuls() {
  // torch keeps the setting under CUDA's name, whatever the device.
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

void Recorder::run() {
  if (device_ && !own_graph_.nodes.empty()) {
    c10::SmallVector<runtime::Memory*, 8> arguments;
    for (const auto& [storage, id] : storages_) arguments.push_back(allocation_of(storage)->block.get());
    engine::Engine::of_device(device_->index()).run(std::move(own_graph_), arguments);
  }
  *this = {};
}

}  // namespace torchwick::backend
