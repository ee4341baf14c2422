#include <ATen/TensorOperators.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/real.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <numbers>

#include "torch/dispatch/registry.h"
#include "torch/errors.h"

// The complex ops that are real ones on the numbers' parts.
namespace torchwick::backend {
namespace {

using at::Scalar;
using at::Tensor;

// These only move numbers, or add them up with real weights.
constexpr const char* kOpsOnParts[] = {"_index_put_impl_",
                                       "cat",
                                       "cumsum",
                                       "flip",
                                       "gather",
                                       "index.Tensor",
                                       "index_add",
                                       "index_copy",
                                       "index_fill_.int_Scalar",
                                       "index_select",
                                       "masked_fill.Scalar",
                                       "masked_scatter_",
                                       "masked_select",
                                       "mean.dim",
                                       "reflection_pad1d",
                                       "reflection_pad2d",
                                       "replication_pad1d",
                                       "replication_pad2d",
                                       "scatter.src",
                                       "scatter_add",
                                       "sum.dim_IntList",
                                       "take",
                                       "tril",
                                       "triu",
                                       "uniform_",
                                       "where.self"};

Tensor only_complex64(const Tensor& tensor) {
  if (tensor.scalar_type() != at::kComplexFloat)
    fail<Unsupported>("for {} tensors", c10::toString(tensor.scalar_type()));
  return tensor;
}

c10::IValue part_of(const c10::Argument& parameter, const c10::IValue& value, bool imaginary) {
  const auto part = [&](const Tensor& tensor) { return (imaginary ? at::imag : at::real)(only_complex64(tensor)); };
  const std::string& name = parameter.name();
  if (value.isNone() || name == "index" || name == "indices" || name == "mask" || name == "condition") return value;
  if (value.isTensor()) return part(value.toTensor());
  if (value.isTensorList()) return c10::fmap(value.toTensorVector(), part);
  if (name == "value") {
    const c10::complex<double> number = value.toScalar().toComplexDouble();
    return imaginary ? number.imag() : number.real();
  }
  if (name != "dtype") return value;
  if (value.toScalarType() != at::kComplexFloat) fail<Unsupported>("for complex tensors and another dtype");
  return at::kFloat;
}

void deliver_complex(Call& call, const Tensor& result) {
  if (call.form() == Form::Functional) return call.deliver(result);
  call.set_output(result.sizes(), only_complex64(call.output()).options()).copy_(result);
}

// Runs an op's real body on the real parts, and then on the imaginary ones.
Registry::Body on_each_part(const Registry::Body& body, const c10::FunctionSchema& schema) {
  return [body, parameters = schema.arguments()](Call& call) {
    std::array<Tensor, 2> results;
    for (const bool imaginary : {false, true}) {
      std::vector<c10::IValue> arguments;
      arguments.reserve(parameters.size());
      for (const c10::Argument& each : parameters)
        arguments.push_back(part_of(each, call.argument(arguments.size()), imaginary));
      Call part(arguments, call.form() == Form::Out ? Form::Functional : call.form(), 1);
      body(part);
      part.run();
      results[imaginary ? 1 : 0] = part.output();
    }
    if (call.form() != Form::InPlace) deliver_complex(call, at::complex(results[0], results[1]));
  };
}

// One real matmul. A number's real part meets a row of `right`, and its imaginary part that row times i.
Tensor complex_product(const Tensor& left, const Tensor& right, int64_t dims) {
  TORCH_CHECK(left.dim() == dims && right.dim() == dims && left.size(-1) == right.size(-2) &&
                  (dims == 2 || left.size(0) == right.size(0)),
              "shapes ", left.sizes(), " and ", right.sizes(), " cannot be multiplied");
  const auto as_real = [](const Tensor& each) { return at::view_as_real(only_complex64(each).resolve_conj()); };
  const Tensor rows = at::stack({as_real(right), as_real(right * c10::complex<double>(0, 1))}, -3);
  const Tensor product = as_real(left).flatten(-2).matmul(rows.flatten(-2).flatten(-3, -2));
  return at::view_as_complex(product.unflatten(-1, {right.size(-1), 2}).contiguous());
}

void define_complex_matmuls(Registry& ops) {
  for (const int64_t dims : {2, 3}) {
    ops.define_complex(dims == 2 ? "mm" : "bmm",
                       Registry::boxed([dims](Call& call, const Tensor& left, const Tensor& right) {
                         deliver_complex(call, complex_product(left, right, dims));
                       }));
    ops.define_complex(dims == 2 ? "addmm" : "baddbmm",
                       Registry::boxed([dims](Call& call, const Tensor& self, const Tensor& left, const Tensor& right,
                                              const Scalar& beta, const Scalar& alpha) {
                         const Tensor product = complex_product(left, right, dims) * alpha;
                         const Tensor addend = only_complex64(self).expand(product.sizes());
                         deliver_complex(call, beta.equal(0) ? product : product.add(addend, beta));
                       }));
  }
}

}  // namespace

void define_complex_linear_ops(Registry& ops) {
  for (const char* name : kOpsOnParts)
    ops.define_complex(name, on_each_part(ops.body_of(name), Registry::schema_of(name)));
  define_complex_matmuls(ops);
  ops.define_complex("normal_", Registry::boxed([](Call& /*call*/, const Tensor& self, double mean, double deviation,
                                                   const std::optional<at::Generator>& generator) {
                       at::view_as_real(only_complex64(self)).normal_(mean, deviation / std::numbers::sqrt2, generator);
                     }));
  ops.define_complex(
      "linalg_vector_norm",
      Registry::boxed([](Call& call, const Tensor& self, const Scalar& order, const std::optional<Dims>& dims,
                         bool keep_dims, std::optional<at::ScalarType> dtype) {
        if (dtype.value_or(at::kComplexFloat) != at::kComplexFloat)
          fail<Unsupported>("for complex tensors and another dtype");
        call.deliver(at::linalg_vector_norm(only_complex64(self).abs(), order,
                                            dims ? at::OptionalIntArrayRef(*dims) : std::nullopt, keep_dims));
      }));
}

}  // namespace torchwick::backend
