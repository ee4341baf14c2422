#include "torch/dispatch/autocast.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>

#include "torch/device/quantized.h"
#include "torch/device/storage.h"

namespace torchwick::backend {
namespace {

// `FullInside` gives its first result the dtype of its first argument.
enum class Precision : uint8_t { Lower, Full, FullInside, FullUnlessAsked, Widest };

bool is_castable(const c10::IValue& argument) {
  return argument.isTensor() && at::autocast::is_eligible(argument.toTensor(), kWebGpu);
}

// Frozen quantised weights keep their blocks. A copy would be several times their size, and autograd would save it.
at::Tensor cast_to(at::ScalarType dtype, const at::Tensor& tensor) {
  const bool keeps_blocks = at::autocast::is_eligible(tensor, kWebGpu) && tensor.scalar_type() != dtype &&
                            !at::isTensorSubclassLike(tensor) && format_of(tensor) != nullptr &&
                            !(tensor.requires_grad() && at::GradMode::is_enabled());
  return keeps_blocks ? with_decoded_dtype(tensor, dtype) : at::autocast::cached_cast(dtype, tensor, kWebGpu);
}

// Boxed: PyTorch's own wrappers are a template for each op, which takes minutes to compile.
template <Precision kPrecision>
void call_cast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inside(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (kPrecision == Precision::FullInside) {
    const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
    call_cast<Precision::Full>(op, stack);
    c10::IValue& result = torch::jit::peek(*stack, 0, op.schema().returns().size());
    result = result.toTensor().to(dtype);
    return;
  } else if constexpr (kPrecision == Precision::FullUnlessAsked) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && is_castable(arguments[0])) dtype = at::kFloat;
  } else {
    const at::ScalarType lower = at::autocast::get_autocast_dtype(kWebGpu);
    const auto is_wider = [&](const c10::IValue& each) {
      return is_castable(each) && each.toTensor().scalar_type() != lower;
    };
    const bool full =
        kPrecision == Precision::Full || (kPrecision == Precision::Widest && std::ranges::any_of(arguments, is_wider));
    const at::ScalarType dtype = full ? at::kFloat : lower;
    for (c10::IValue& each : arguments) {
      if (each.isTensor()) each = cast_to(dtype, each.toTensor());
      if (each.isTensorList()) each = at::autocast::cached_cast(dtype, at::TensorList(each.toTensorVector()), kWebGpu);
    }
  }
  op.callBoxed(stack);
}

// Each entry is an op's name, and perhaps a comma and its overload.
template <Precision kPrecision>
void cast_ops(torch::Library& library, std::initializer_list<std::string> entries) {
  for (std::string name : entries) {
    if (const size_t comma = name.find(", "); comma != std::string::npos) name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&call_cast<kPrecision>>());
  }
}

}  // namespace

void register_autocast() {
  const auto library_for = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  };
  library_for("_")->fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = *library_for("aten");
#define TORCHWICK_ENTRY(...) #__VA_ARGS__,
  cast_ops<Precision::Lower>(aten, {AT_FORALL_LOWER_PRECISION_FP(TORCHWICK_ENTRY)});
  cast_ops<Precision::Full>(aten, {AT_FORALL_FP32(TORCHWICK_ENTRY) "binary_cross_entropy"});
  cast_ops<Precision::FullUnlessAsked>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(TORCHWICK_ENTRY)});
  cast_ops<Precision::Widest>(aten, {AT_FORALL_PROMOTE(TORCHWICK_ENTRY)});
#undef TORCHWICK_ENTRY
  torch::Library& vision = *library_for("torchvision");
  cast_ops<Precision::Full>(vision, {"nms"});
  cast_ops<Precision::FullInside>(vision, {"deform_conv2d", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"});
}

}  // namespace torchwick::backend
