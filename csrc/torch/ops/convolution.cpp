#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "torch/dispatch/fallback.h"
#include "torch/ops/gradient_scaling.h"
#include "torch/ops/pointwise.h"

namespace torchwick::backend {
namespace {

using at::IntArrayRef;
using at::Tensor;
using ir::Expr;
using ir::convolution::Slide;

Expr sum_of_window() { return ir::result(0, ir::DType::F32); }

// An operand of a convolution's node. `shape` is that of its domain, which ends with the channels of one group.
struct Channelled {
  Expr values;
  Dims shape;

  int64_t channels() const { return shape.back(); }
};

// With a stride, the places of the input that have the same remainder meet the same taps. Along one axis, these are
// the remainders, or phases, that meet equally many.
struct Phases {
  int64_t first;
  int64_t count;
  int64_t taps;
};

// Adds the nodes of a convolution and of its gradients. Their stores are over images with the channels last, and have
// `sum_of_window` in their values.
class Convolution {
 public:
  Convolution(Call& call, const Tensor& weight, const Dims& strides, const Dims& padding, const Dims& dilation,
              int64_t groups)
      : call_(call), weight_(weight), groups_(groups) {
    for (size_t d = 0; d < strides.size(); ++d) slides_.push_back({strides[d], dilation[d], padding[d]});
  }

  // A depthwise convolution would leave a tile all but empty.
  bool is_tiled() const { return weight_.size(0) / groups_ * weight_.size(1) >= ir::convolution::kChannelUnit; }
  // How far the ends of a window are apart.
  int64_t span(size_t d) const { return slides_[d].dilation * (weight_.sizes()[d + 2] - 1); }

  // With a `unit`, it is divided by that and kept as f16.
  Channelled image(const Tensor& tensor, const Expr& unit = {}) const {
    return operand(tensor.movedim(1, -1).unflatten(-1, {groups_, -1}), unit);
  }

  void forward(const Channelled& input, const Tensor& output, ir::Store store) const {
    const Channelled filters = operand(weight_.unflatten(0, {groups_, -1}).movedim(2, -1));
    add(ir::Family::Convolution, input, filters.values, filters.shape[1], output.sizes().slice(2),
        weight_.sizes().slice(2), slides_, std::move(store));
  }

  // Each phase becomes channels of its own in a convolution without a stride, so that no zeros need lie between the
  // gradient's elements.
  void to_input(const Channelled& gradient, const Tensor& input, const ir::Store& store) const {
    const Tensor filters = without_gaps().unflatten(0, {groups_, -1});
    Dims places;
    Dims interleaved = {input.size(0)};
    std::vector<Slide> backwards;
    for (size_t d = 0; d < slides_.size(); ++d) {
      const auto [stride, dilation, padding] = slides_[d];
      places.push_back(ceil_div(input.sizes()[d + 2] + padding % stride, stride));
      interleaved.push_back(places.back() * stride);
      backwards.push_back({1, stride == 1 ? -dilation : -1, -(padding / stride)});
    }
    interleaved.push_back(input.size(1));
    const bool has_phases = std::ranges::any_of(slides_, [](const Slide& slide) { return slide.stride > 1; });
    const Expr sums = has_phases ? call_.temporary(ir::DType::F32, c10::multiply_integers(interleaved)) : Expr();
    const at::DimVector steps = c10::contiguous_strides(interleaved);

    for (const std::vector<Phases>& phases : all_phases(filters.sizes().slice(3))) {
      const Expr place = has_phases ? reindex(sums, {layout_of(phases, input.size(0), places, steps)}) : Expr();
      Dims taps;
      for (const Phases& each : phases) taps.push_back(each.taps);
      if (c10::multiply_integers(taps) == 0) {
        call_.store(place, real(0));
        continue;
      }
      const Channelled own = operand(filters_of(phases, filters));
      const int64_t outputs = c10::multiply_integers(IntArrayRef(own.shape).slice(1, slides_.size() + 1));
      add(ir::Family::Convolution, gradient, own.values, outputs, places, taps, backwards,
          has_phases ? ir::Store{place, sum_of_window()} : store);
    }
    if (!has_phases) return;
    int64_t start = 0;
    for (size_t d = 0; d < slides_.size(); ++d) start += slides_[d].padding % slides_[d].stride * steps[d + 1];
    finish(store, reindex(sums, {ir::Layout::strided(input.movedim(1, -1).sizes(), steps, start)}));
  }

  void to_weight(const Channelled& input, const Channelled& gradient, const ir::Store& store) const {
    const IntArrayRef taps = weight_.sizes().slice(2);
    const Dims padded = {groups_, gradient.channels(), c10::multiply_integers(taps), input.channels()};
    const Expr sums = call_.temporary(ir::DType::F32, c10::multiply_integers(padded));
    add(ir::Family::FilterGradient, input, gradient.values, gradient.channels(),
        IntArrayRef(gradient.shape).slice(1, taps.size()), taps, slides_, {sums, sum_of_window()});
    const Dims wanted = {groups_, weight_.size(0) / groups_, padded[2], weight_.size(1)};
    finish(store, reindex(sums, {ir::Layout::strided(wanted, c10::contiguous_strides(padded))}));
  }

 private:
  // For tiles, a copy whose channels lie together, with zeros up to whole packets. The compiler drops the copy of what
  // lies so already, and otherwise moves it into the work that made the tensor.
  Channelled operand(const Tensor& tensor, const Expr& unit = {}) const {
    Channelled result{call_.read(tensor), tensor.sizes().vec()};
    if (!is_tiled()) return result;
    const int64_t channels = tensor.size(-1);
    if (channels % ir::convolution::kChannelUnit != 0) {
      result.shape.back() = round_up(channels, ir::convolution::kChannelUnit);
      at::DimVector strides(tensor.strides());
      const int64_t step = std::exchange(strides.back(), 0);
      const Expr channel = coordinate(result.shape, tensor.dim() - 1);
      const Expr offset = minimum(channel, ir::int32(channels - 1)) * ir::int32(step);
      const Expr nearest = offset_by(call_.view(tensor, result.shape, strides), offset, 1, (channels - 1) * step);
      result.values = where(less(channel, ir::int32(channels)), nearest, ir::constant(0, nearest->dtype));
    }
    const int64_t count = c10::multiply_integers(result.shape);
    if (unit)
      result.values = cast(widened(result.values) / reindex(unit, {ir::repeating(1, count, 1)}), ir::DType::F16);
    result.values = call_.stored(result.values, count);
    return result;
  }

  void add(ir::Family family, const Channelled& input, const Expr& factor, int64_t outputs, IntArrayRef places,
           IntArrayRef taps, const std::vector<Slide>& slides, ir::Store store) const {
    Dims dims = {input.shape[0], groups_, input.channels(), outputs};
    for (const IntArrayRef sizes : {IntArrayRef(input.shape).slice(1, slides.size()), places, taps}) {
      dims.insert(dims.end(), sizes.begin(), sizes.end());
      dims.insert(dims.end(), ir::convolution::kMostAxes - sizes.size(), 1);
    }
    call_.add({.family = family,
               .dims = std::move(dims),
               .inputs = {input.values, factor},
               .stores = {std::move(store)},
               .slides = slides});
  }

  void finish(const ir::Store& store, const Expr& sums) const {
    call_.store(store.place, rewrite(store.value, [&](const Expr& term) {
                  return term->kind == ir::Term::Kind::Result ? sums : term;
                }));
  }

  // Along an axis that has both a stride and a dilation, zeros lie between the taps.
  Tensor without_gaps() const {
    Dims shape = weight_.sizes().vec();
    for (size_t d = 0; d < slides_.size(); ++d) {
      if (slides_[d].stride > 1) shape[d + 2] = span(d) + 1;
    }
    if (weight_.sizes() == IntArrayRef(shape)) return weight_;
    Tensor filters = weight_.new_zeros(shape);
    Tensor taps = filters;
    for (int64_t d = 0; d < std::ssize(slides_); ++d) {
      if (slides_[d].stride > 1) taps = taps.slice(d + 2, 0, shape[d + 2], slides_[d].dilation);
    }
    taps.copy_(weight_);
    return filters;
  }

  // Along each axis, the first phases may meet one tap more than the rest.
  std::vector<std::vector<Phases>> all_phases(IntArrayRef taps) const {
    std::vector<std::vector<Phases>> all(1);
    for (size_t d = 0; d < slides_.size(); ++d) {
      const int64_t stride = slides_[d].stride;
      const int64_t longer = taps[d] % stride;
      for (const std::vector<Phases>& outer : std::exchange(all, {})) {
        for (const Phases& each :
             {Phases{0, longer, taps[d] / stride + 1}, {longer, stride - longer, taps[d] / stride}}) {
          if (each.count > 0) all.emplace_back(outer).push_back(each);
        }
      }
    }
    return all;
  }

  // From (groups, the gradient's channels, the input's, taps) to (groups, phases, the input's, taps, the gradient's).
  Tensor filters_of(const std::vector<Phases>& phases, const Tensor& filters) const {
    const size_t axes = slides_.size();
    Dims sizes(2 * axes + 3);
    Dims strides(sizes.size());
    int64_t start = filters.storage_offset();
    const auto set = [&](size_t dim, int64_t size, int64_t stride) {
      std::tie(sizes[dim], strides[dim]) = {size, stride};
    };
    set(0, groups_, filters.stride(0));
    set(axes + 1, filters.size(2), filters.stride(2));
    set(2 * axes + 2, filters.size(1), filters.stride(1));
    for (size_t d = 0; d < axes; ++d) {
      const int64_t step = filters.strides()[d + 3];
      set(1 + d, phases[d].count, step);
      set(axes + 2 + d, phases[d].taps, slides_[d].stride * step);
      start += phases[d].first * step;
    }
    return filters.as_strided(sizes, strides, start);
  }

  // Over (batch, places, groups, phases, channels), in an image that has these `steps`.
  ir::Layout layout_of(const std::vector<Phases>& phases, int64_t batch, IntArrayRef places, IntArrayRef steps) const {
    std::vector<ir::Axis> axes = {{batch, steps[0]}};
    for (size_t d = 0; d < places.size(); ++d) axes.push_back({places[d], slides_[d].stride * steps[d + 1]});
    axes.push_back({groups_, weight_.size(1)});
    int64_t start = 0;
    for (size_t d = 0; d < places.size(); ++d) {
      axes.push_back({phases[d].count, steps[d + 1]});
      start += phases[d].first * steps[d + 1];
    }
    axes.push_back({weight_.size(1), 1});
    return ir::Layout(std::move(axes), start);
  }

  Call& call_;
  const Tensor& weight_;
  int64_t groups_;
  std::vector<Slide> slides_;
};

ir::Store with_channels_last(Call& call, const Tensor& output, const Expr& value) {
  return {call.read(output.movedim(1, -1)), cast(value, dtype_of(output))};
}

void convolve(Call& call, const Tensor& input, const Tensor& weight, const OptionalTensor& bias, const Dims& strides,
              const Dims& padding, const Dims& dilation, bool transposed, const Dims& output_padding, int64_t groups) {
  TORCH_CHECK(input.dtype() == weight.dtype() && (!is_given(bias) || input.dtype() == bias->dtype()), "Input type (",
              input.dtype(), "), weight type (", weight.dtype(), ") and bias type should be the same");
  TORCH_CHECK(strides.size() <= ir::convolution::kMostAxes, "convolution takes 1 to 3 dimensions, not ",
              strides.size());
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
  const Tensor& output = call.set_output(shape, input.options());
  if (output.numel() == 0) return;
  Expr value = sum_of_window();
  if (is_given(bias)) value = value + widened(call.read(bias.value(), output.movedim(1, -1).sizes()));
  ir::Store store = with_channels_last(call, output, value);
  const Channelled image = convolution.image(input);
  transposed ? convolution.to_input(image, output, store) : convolution.forward(image, output, std::move(store));
}

void convolve_backward(Call& call, const Tensor& gradient, const Tensor& input, const Tensor& weight,
                       const Dims& strides, const Dims& padding, const Dims& dilation, bool transposed,
                       const Dims& /*output_padding*/, int64_t groups, std::array<bool, 3> wanted) {
  const Convolution convolution(call, weight, strides, padding, dilation, groups);
  // Windows overlap, so the whole gradient has one unit.
  const bool scales = convolution.is_tiled() && pays_to_scale(gradient);
  const Expr unit = scales ? units_of(call, call.read(gradient), 1, gradient.numel(), kLargestScaled) : Expr();
  const Channelled scaled = convolution.image(gradient, unit);
  const auto store_of = [&](size_t output, const Tensor& like) {
    const Expr sum = sum_of_window();
    return with_channels_last(call, call.set_output(output, like.sizes(), {}, like.options()),
                              scales ? sum * reindex(unit, {ir::repeating(1, like.numel(), 1)}) : sum);
  };
  if (wanted[0]) {
    transposed ? convolution.forward(scaled, input, store_of(0, input))
               : convolution.to_input(scaled, input, store_of(0, input));
  }
  if (wanted[1]) {
    const Channelled image = convolution.image(input);
    convolution.to_weight(transposed ? scaled : image, transposed ? image : scaled, store_of(1, weight));
  }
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
