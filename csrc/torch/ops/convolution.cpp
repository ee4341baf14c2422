#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "torch/dispatch/fallback.h"
#include "torch/ops/gradient_scaling.h"
#include "torch/ops/matmul.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using at::IntArrayRef;
using at::Tensor;
using ir::Expr;

// A convolution and both of its gradients are matmuls with a view of the input's windows.
class Convolution {
 public:
  Convolution(Call& call, const Tensor& weight, Dims strides, Dims padding, Dims dilation, int64_t groups)
      : call_(call),
        weight_(weight),
        window_(weight.sizes().slice(2)),
        strides_(std::move(strides)),
        padding_(std::move(padding)),
        dilation_(std::move(dilation)),
        groups_(groups) {}

  // How far the ends of a window are apart.
  int64_t span(size_t d) const { return dilation_[d] * (window_[d] - 1); }

  // Each is over the contiguous form of the tensor whose shape it is given.
  Expr forward(const Tensor& input, IntArrayRef output_shape) const {
    return correlate(padded(input, output_shape), weight_.unflatten(0, {groups_, -1}), output_shape, strides_,
                     dilation_);
  }

  // With a stride, the places that have the same remainder meet the same taps. Each such *phase* becomes channels of
  // its own in a convolution without a stride, so that no zeros need lie between the gradient's elements.
  Expr to_input(const Tensor& gradient, IntArrayRef input_shape) const {
    const Tensor filters = filters_by_phase();
    Dims by_phase = {input_shape[0], groups_ * filters.size(1)};
    Dims interleaved = {input_shape[0], input_shape[1]};
    Dims lengths;
    Dims before;
    Dims dilation;
    for (size_t d = 0; d < window_.size(); ++d) {
      by_phase.push_back(ceil_div(input_shape[d + 2] + skipped(d), strides_[d]));
      interleaved.push_back(by_phase.back() * strides_[d]);
      dilation.push_back(strides_[d] == 1 ? dilation_[d] : 1);
      const int64_t reach = (filters.sizes()[d + 3] - 1) * dilation[d];
      lengths.push_back(by_phase.back() + reach);
      before.push_back(reach - padding_[d] / strides_[d]);
    }
    const Expr phases =
        correlate(with_border(gradient, lengths, before), filters, by_phase, Dims(window_.size(), 1), dilation);

    const at::DimVector places = c10::contiguous_strides(by_phase);
    const at::DimVector wanted = c10::contiguous_strides(interleaved);
    int64_t phase_stride = wanted[1];
    int64_t start = 0;
    std::vector<ir::Axis> axes = {{input_shape[0] * input_shape[1], phase_stride}};
    for (size_t d = 0; d < window_.size(); ++d) {
      axes.push_back({by_phase[d + 2], places[d + 2]});
      axes.push_back({strides_[d], phase_stride /= strides_[d]});
      start += skipped(d) * wanted[d + 2];
    }
    return reindex(phases, ir::chain({ir::Layout::strided(input_shape, wanted, start)}, {ir::Layout(axes)}));
  }

  Expr to_weight(const Tensor& input, const Tensor& gradient) const {
    const Tensor source = padded(input, gradient.sizes());
    const Tensor by_channel = gradient.transpose(0, 1);
    const int64_t depth = gradient.numel() / gradient.size(1);
    std::vector<ir::Axis> axes = {{source.size(1), source.stride(1)}};
    add_axes(axes, source, window_, dilation_);
    axes.push_back({source.size(0), source.stride(0)});
    add_axes(axes, source, gradient.sizes().slice(2), strides_);
    return multiply(call_.read(by_channel), view(source, axes),
                    {groups_, weight_.size(0) / groups_, weight_.numel() / weight_.size(0), depth});
  }

 private:
  static void add_axes(std::vector<ir::Axis>& axes, const Tensor& source, IntArrayRef sizes, IntArrayRef steps) {
    for (size_t d = 0; d < sizes.size(); ++d) axes.push_back({sizes[d], steps[d] * source.strides()[d + 2]});
  }

  Expr view(const Tensor& tensor, const std::vector<ir::Axis>& axes) const {
    Dims sizes;
    Dims strides;
    for (const ir::Axis& axis : axes) {
      sizes.push_back(axis.size);
      strides.push_back(axis.stride);
    }
    return call_.view(tensor, sizes, strides);
  }

  Tensor padded(const Tensor& input, IntArrayRef output_shape) const {
    Dims lengths;
    bool fits = true;
    for (size_t d = 0; d < window_.size(); ++d) {
      lengths.push_back((output_shape[d + 2] - 1) * strides_[d] + span(d) + 1);
      fits = fits && padding_[d] == 0 && lengths[d] <= input.sizes()[d + 2];
    }
    return fits ? input : with_border(input, lengths, padding_);
  }

  // Zeros, with element i of `source` at `before + i` wherever that is inside.
  Tensor with_border(Tensor source, IntArrayRef lengths, IntArrayRef before) const {
    at::DimVector shape(source.sizes().slice(0, 2));
    shape.append(lengths.begin(), lengths.end());
    const auto is_zero = [](int64_t each) { return each == 0; };
    if (source.sizes() == IntArrayRef(shape) && std::ranges::all_of(before, is_zero)) return source;
    Tensor result = new_tensor(shape, {}, source.scalar_type(), source.device());
    call_.write(result, real(0));
    Tensor places = result;
    for (int64_t d = 0; d < std::ssize(lengths); ++d) {
      const int64_t first = std::max<int64_t>(-before[d], 0);
      places = places.slice(d + 2, before[d] + first);
      source = source.slice(d + 2, first, first + places.size(d + 2));
      places = places.slice(d + 2, 0, source.size(d + 2));
    }
    call_.write(places, call_.read(source));
    return result;
  }

  // The padding that is left after whole strides.
  int64_t skipped(size_t d) const { return padding_[d] % strides_[d]; }

  // Of the shape (groups, the input's channels and phases, the gradient's channels, taps in reverse).
  Tensor filters_by_phase() const {
    const auto dims = std::ssize(window_);
    Dims shape(weight_.sizes().begin(), weight_.sizes().end());
    for (int64_t d = 0; d < dims; ++d) {
      if (strides_[d] > 1) shape[d + 2] = round_up(span(d) + 1, strides_[d]);
    }
    Tensor filters = weight_;
    if (weight_.sizes() != IntArrayRef(shape)) {
      Tensor taps = filters = weight_.new_zeros(shape);
      for (int64_t d = 0; d < dims; ++d) {
        if (strides_[d] > 1) taps = taps.slice(d + 2, 0, span(d) + 1, dilation_[d]);
      }
      taps.copy_(weight_);
    }
    filters = filters.unflatten(0, {groups_, -1});
    Dims order = {0, 2};
    Dims taps;
    for (int64_t d = 0; d < dims; ++d) {
      taps.push_back(2 * d + 3);
      order.push_back(2 * d + 4);
      filters = filters.unflatten(taps.back(), {-1, strides_[d]});
    }
    order.push_back(1);
    order.insert(order.end(), taps.begin(), taps.end());
    return filters.flip(taps).permute(order).flatten(1, dims + 1);
  }

  // `filters` has the shape (groups, outputs, inputs, window).
  Expr correlate(const Tensor& source, const Tensor& filters, IntArrayRef shape, IntArrayRef steps,
                 IntArrayRef dilation) const {
    const int64_t inputs = filters.size(2);
    const IntArrayRef window = filters.sizes().slice(3);
    std::vector<ir::Axis> axes = {{shape[0], source.stride(0)}, {groups_, inputs * source.stride(1)}};
    add_axes(axes, source, shape.slice(2), steps);
    axes.push_back({inputs, source.stride(1)});
    add_axes(axes, source, window, dilation);
    return multiply(reindex(call_.read(filters), {ir::repeating(1, shape[0], filters.numel())}), view(source, axes),
                    {shape[0] * groups_, filters.size(1), c10::multiply_integers(shape.slice(2)),
                     inputs * c10::multiply_integers(window)});
  }

  // A depthwise convolution would leave a tile all but empty.
  Expr multiply(const Expr& left, const Expr& right, const MatmulShape& shape) const {
    if (std::min({shape.rows, shape.columns, shape.depth}) < 4) return sum_products(call_, left, right, shape);
    Expr result = call_.temporary(ir::DType::F32, shape.batch * shape.rows * shape.columns);
    call_.add({.family = ir::Family::Matmul,
               .dims = {shape.batch, shape.rows, shape.columns, shape.depth},
               .inputs = {left, {}, {}, right},
               .stores = {{result, ir::result(ir::matmul::kRight, ir::DType::F32)}}});
    return result;
  }

  Call& call_;
  const Tensor& weight_;
  IntArrayRef window_;
  Dims strides_;
  Dims padding_;
  Dims dilation_;
  int64_t groups_;
};

void convolve(Call& call, const Tensor& input, const Tensor& weight, const OptionalTensor& bias, const Dims& strides,
              const Dims& padding, const Dims& dilation, bool transposed, const Dims& output_padding, int64_t groups) {
  TORCH_CHECK(input.dtype() == weight.dtype() && (!is_given(bias) || input.dtype() == bias->dtype()), "Input type (",
              input.dtype(), "), weight type (", weight.dtype(), ") and bias type should be the same");
  const Convolution convolution(call, weight, strides, padding, dilation, groups);
  at::DimVector shape = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (size_t d = 0; d < strides.size(); ++d) {
    const int64_t length = input.sizes()[d + 2];
    const int64_t beyond = convolution.span(d) - 2 * padding[d];
    TORCH_CHECK(!transposed || output_padding[d] < std::max(strides[d], dilation[d]),
                "output padding must be smaller than either stride or dilation");
    shape.push_back(transposed ? (length - 1) * strides[d] + beyond + output_padding[d] + 1
                               : (length - beyond - 1) / strides[d] + 1);
    TORCH_CHECK(shape.back() > 0 && dilation[d] > 0, "convolution has no output for an input of shape ", input.sizes());
  }
  Expr value = transposed ? convolution.to_input(input, shape) : convolution.forward(input, shape);
  if (is_given(bias)) {
    at::DimVector along_channels(shape.size(), 0);
    along_channels[1] = bias->stride(0);
    value = value + widened(call.view(bias.value(), shape, along_channels));
  }
  call.write(call.set_output(shape, input.options()), value);
}

void convolve_backward(Call& call, const Tensor& gradient, const Tensor& input, const Tensor& weight,
                       const Dims& strides, const Dims& padding, const Dims& dilation, bool transposed,
                       const Dims& /*output_padding*/, int64_t groups, std::array<bool, 3> wanted) {
  const Convolution convolution(call, weight, strides, padding, dilation, groups);
  // Windows overlap, so the whole gradient has one unit.
  Tensor scaled = gradient;
  Expr unit;
  if (gradient.numel() > 0 && pays_to_scale(gradient)) {
    unit = units_of(call, call.read(gradient), 1, gradient.numel(), kLargestScaled);
    scaled = new_tensor(gradient.sizes(), {}, gradient.scalar_type(), gradient.device());
    call.write(scaled, widened(call.read(gradient)) / reindex(unit, {ir::repeating(1, gradient.numel(), 1)}));
  }
  const auto write = [&](size_t output, const Tensor& like, const Expr& value) {
    call.write(call.set_output(output, like.sizes(), {}, like.options()),
               unit ? value * reindex(unit, {ir::repeating(1, like.numel(), 1)}) : value);
  };
  if (wanted[0]) {
    write(0, input,
          transposed ? convolution.forward(scaled, input.sizes()) : convolution.to_input(scaled, input.sizes()));
  }
  if (wanted[1])
    write(1, weight, transposed ? convolution.to_weight(scaled, input) : convolution.to_weight(input, scaled));
  if (!wanted[2]) return;
  const int64_t channels = gradient.size(1);
  call.write(call.set_output(2, {channels}, {}, weight.options()),
             call.reduce(ir::Op::Add, call.read(gradient.transpose(0, 1)), channels, gradient.numel() / channels));
}

// PyTorch's own kernels check the arguments and then call the two above, which the CPU does not have.
void check_or_fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::ScalarType type = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().scalar_type();
  const std::optional<ir::DType> dtype = find_dtype(type);
  if (!dtype || !is_float(*dtype)) return run_on_cpu(op, *stack, fmt::format("for {} tensors", c10::toString(type)));
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

}  // namespace

void define_convolution_ops(Registry& ops) {
  ops.define("convolution_overrideable", &convolve);
  ops.define("convolution_backward_overrideable", &convolve_backward);
  for (const char* name : {"_convolution", "convolution_backward"}) {
    ops.library().impl(name, torch::CppFunction::makeFromBoxedFunction<&check_or_fall_back>());
  }
}

}  // namespace torchwick::backend
