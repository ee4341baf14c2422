#pragma once

#include <ATen/core/IListRef.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch/dispatch/call.h"

namespace torchwick::backend {

using Dims = std::vector<int64_t>;
using OptionalTensor = std::optional<at::Tensor>;

// Holds a boxed argument as the type that a parameter wants.
template <class T>
auto unbox(const c10::IValue& value) {
  if constexpr (std::is_same_v<T, at::OptionalScalarRef>) {
    struct Holder {
      std::optional<at::Scalar> scalar;
      operator T() const { return scalar ? T(*scalar) : T(); }
    };
    return Holder{value.toOptional<at::Scalar>()};
  } else if constexpr (std::is_same_v<T, c10::IValue>) {
    return value;
  } else if constexpr (std::is_same_v<T, at::OptionalTensorRef>) {
    return value.isNone() ? T() : T(value.toTensor());
  } else if constexpr (std::is_same_v<T, std::optional<std::string_view>>) {
    return value.isNone() ? T() : T(value.toStringView());
  } else {
    return value.to<T>();
  }
}

// Calls `function` with the call's first arguments, as many as it has parameters.
template <class... Parameters, class Function>
void apply_arguments(const Call& call, Function&& function) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    function(unbox<std::decay_t<Parameters>>(call.argument(kIndex))...);
  }
  (std::index_sequence_for<Parameters...>());
}

// Registers ops for the device. They are boxed, so that one body serves an op's functional, in-place and out= forms,
// and any call can still go to the CPU.
class Registry {
 public:
  using Body = std::function<void(Call&)>;

  Registry();

  torch::Library& library() { return library_; }

  // `name` is one overload, such as "add.Tensor"; those with the same inputs come with it.
  void define_boxed(const std::string& name, const Body& body);

  // `body` takes the call, and then as many of the op's arguments as it needs.
  template <class Function>
  static Body boxed(Function body) {
    return []<class... Parameters>(const std::function<void(Call&, Parameters...)>& typed) {
      return Body([typed](Call& call) {
        apply_arguments<Parameters...>(call, [&](const auto&... arguments) { typed(call, arguments...); });
      });
    }(std::function(std::move(body)));
  }

  template <class Function>
  void define(const std::string& name, Function body) {
    define_boxed(name, boxed(std::move(body)));
  }

  // Gives an op that has been defined a second body, for the calls that have a complex argument.
  void define_complex(const std::string& name, const Body& body) { bodies_.at(name)->complex = body; }
  const Body& body_of(const std::string& name) const { return bodies_.at(name)->real; }
  static const c10::FunctionSchema& schema_of(const std::string& name);

  // A functional op of another library, which need not have been loaded yet.
  static void define_in(torch::Library& library, const char* name, const Body& body);

  struct Bodies {
    Body real;
    Body complex = {};
  };

 private:
  torch::Library library_;
  std::unordered_multimap<std::string, c10::OperatorName> overloads_;
  std::unordered_map<std::string, std::shared_ptr<Bodies>> bodies_;
};

void define_tensor_ops(Registry& ops);
void define_copy_ops(Registry& ops);
void define_factory_ops(Registry& ops);
void define_pointwise_ops(Registry& ops);
void define_activation_ops(Registry& ops);
void define_reduction_ops(Registry& ops);
void define_normalization_ops(Registry& ops);
void define_sorting_ops(Registry& ops);
void define_indexing_ops(Registry& ops);
void define_shape_ops(Registry& ops);
void define_matmul_ops(Registry& ops);
void define_attention_ops(Registry& ops);
void define_expert_ops(Registry& ops);
void define_linear_attention_ops(Registry& ops);
void define_random_ops(Registry& ops);
void define_function_ops(Registry& ops);
void define_loss_ops(Registry& ops);
void define_softmax_ops(Registry& ops);
void define_scan_ops(Registry& ops);
void define_selection_ops(Registry& ops);
void define_scatter_ops(Registry& ops);
void define_padding_ops(Registry& ops);
void define_pooling_ops(Registry& ops);
void define_interpolation_ops(Registry& ops);
void define_convolution_ops(Registry& ops);
void define_optimizer_ops(Registry& ops);
void define_recurrent_ops(Registry& ops);
void define_grid_sample_ops(Registry& ops);
void define_box_ops(Registry& ops);
void define_deformable_convolution_ops(Registry& ops);
void define_fft_ops(Registry& ops);
void define_linear_system_ops(Registry& ops);
// These come last, since they add to ops that have been defined.
void define_complex_pointwise_ops(Registry& ops);
void define_complex_linear_ops(Registry& ops);

}  // namespace torchwick::backend
