#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/scalar_tensor.h>

#include <cstring>

#include "torch/capture/trace.h"
#include "torch/capture/traced_function.h"
#include "torch/device/quantized.h"
#include "torch/device/transfer.h"
#include "torch/dispatch/fallback.h"
#include "torch/dispatch/registry.h"
#include "torch/errors.h"
#include "torch/ops/complex/numbers.h"
#include "torch/ops/float8.h"

namespace torchwick::backend {
namespace {

using at::Tensor;
using ir::DType;

// A dtype that the device cannot compute with can still be moved, as integers of its size.
DType storable_type(const Tensor& tensor) {
  if (const std::optional<DType> own = find_dtype(tensor.scalar_type())) return *own;
  switch (tensor.itemsize()) {
    case 1: return DType::U8;
    case 2: return DType::I16;
    case 4: return DType::I32;
    case 8: return DType::I64;
    default: return dtype_of(tensor);
  }
}

bool is_convertible(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return find_dtype(type) || type == at::kComplexFloat || is_float8(type);
}

void convert(Call& call, const Tensor& self, const Tensor& source) {
  if (source.is_complex() && !self.is_complex() && self.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  Complex value{{}, real(0)};
  if (source.is_complex()) {
    value = read_complex(call, source, self.sizes());
  } else {
    value.re = is_float8(source.scalar_type())
                   ? from_float8(call.read(source, self.sizes(), DType::U8), source.scalar_type())
                   : call.read(source, self.sizes());
    if (source.is_neg()) value.re = -value.re;
  }
  if (self.is_complex()) return write_complex(call, self, {cast(value.re, DType::F32), value.im});
  if (self.is_neg()) value.re = -value.re;
  if (is_float8(self.scalar_type())) {
    call.store(call.read(self, self.sizes(), DType::U8), to_float8(cast(value.re, DType::F32), self.scalar_type()));
  } else if (self.scalar_type() == at::kBool && source.is_complex()) {
    call.write(self, cast(value.re, DType::Bool) | cast(value.im, DType::Bool));
  } else {
    call.write(self, value.re);
  }
}

void copy_on_device(Call& call, const Tensor& self, const Tensor& source) {
  at::assert_no_partial_overlap(self, source);
  if (self.dtype() == source.dtype() && self.is_conj() == source.is_conj() && self.is_neg() == source.is_neg()) {
    if (self.is_complex()) return copy_on_device(call, real_parts(self), real_parts(source));
    const DType dtype = storable_type(self);
    return call.store(call.read(self, self.sizes(), dtype), call.read(source, self.sizes(), dtype));
  }
  if (is_convertible(self) && is_convertible(source)) return convert(call, self, source);
  count_fallback("aten::copy_",
                 fmt::format("from {} to {}", c10::toString(source.scalar_type()), c10::toString(self.scalar_type())));
  // cpu() would first resolve the flags on the device, which leads back here.
  upload(self, Tensor(at::detail::empty_cpu(source.sizes(), source.scalar_type())).copy_(source));
}

void fill(Call& call, const Tensor& self, const at::Scalar& value) {
  // The CPU's conversion refuses values that the dtype cannot hold.
  const Tensor converted = at::scalar_tensor(value, self.scalar_type());
  if (self.scalar_type() == at::kComplexFloat) return write_complex(call, self, complex_of(value));
  if (self.is_complex()) return upload(self, converted);
  const DType dtype = storable_type(self);
  if (find_dtype(self.scalar_type())) return call.write(self, scalar(converted.item(), dtype));
  int64_t bits = 0;
  std::memcpy(&bits, converted.const_data_ptr(), converted.itemsize());
  call.store(call.read(self, self.sizes(), dtype), ir::constant(bits, dtype));
}

void copy(Call& call, const Tensor& self, const Tensor& source) {
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "copy_: the source's shape ", source.sizes(),
              " cannot be broadcast to the destination's shape ", self.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_meta() || !source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (self.numel() == 0 || self.is_meta() || self.is_same(source)) return;
  at::assert_no_internal_overlap(self);
  const bool is_recorded = Trace::active() != nullptr && Trace::active()->captures();
  if (source._is_zerotensor()) {
    self.zero_();
  } else if (self.device() == source.device()) {
    copy_on_device(call, self, expanded_if_reinterpreted(source));
  } else if (self.is_cpu()) {
    download(self, expanded_if_reinterpreted(source));
  } else if (source.is_cpu() && source.numel() == 1 && is_recorded) {
    // A recording fixes the host's values, so one number needs no upload.
    fill(call, self, source.item());
  } else if (on_webgpu(self) && on_webgpu(source) && is_recorded) {
    copy_on_device(call, self, sent_to(self.device(), source));
  } else if (on_webgpu(self)) {
    upload(self, source.cpu());
  } else {
    self.copy_(source.cpu());
  }
}

at::Scalar item(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "a Tensor with 0 elements cannot be converted to Scalar");
  return self.as_strided({}, {}).cpu().item();
}

// For CPU fallbacks. Some ops take another path by their input's strides, and their backward pass expects the same.
std::vector<Tensor> with_same_strides_on_cpu(at::TensorList tensors) {
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) {
    if (!on_webgpu(tensor) || tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) {
      copies.push_back(tensor.cpu());
      continue;
    }
    Tensor distinct = tensor;
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      if (tensor.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
    }
    copies.push_back(
        distinct.new_empty_strided(distinct.sizes(), distinct.strides(), at::kCPU).copy_(distinct).expand_as(tensor));
  }
  return copies;
}

}  // namespace

void define_copy_ops(Registry& ops) {
  ops.define("copy_", &copy);
  ops.define("fill_.Scalar", &fill);
  ops.define("zero_", [](Call& call, const Tensor& self) { fill(call, self, 0); });
  ops.define("fill_.Tensor", [](Call& call, const Tensor& self, const Tensor& value) {
    TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ", value.dim(),
                " dimensions.");
    value.is_cpu() ? fill(call, self, value.item()) : copy(call, self, value.is_alias_of(self) ? value.clone() : value);
  });

  torch::Library& library = ops.library();
  library.impl("_copy_from",
               [](const Tensor& from, const Tensor& to, bool /*non_blocking*/) { return to.copy_(from); });
  library.impl("_copy_from_and_resize",
               [](const Tensor& from, const Tensor& to) { return to.resize_(from.sizes()).copy_(from); });
  library.impl("_to_cpu", &with_same_strides_on_cpu);
  library.impl("_local_scalar_dense", &item);
  library.impl("_assert_async", [](const Tensor& self) {
    TORCH_CHECK(self.is_nonzero(), "Expected Tensor with single nonzero value, but got zero");
  });
  library.impl("_assert_async.msg",
               [](const Tensor& self, std::string_view message) { TORCH_CHECK(self.is_nonzero(), message); });
}

}  // namespace torchwick::backend
