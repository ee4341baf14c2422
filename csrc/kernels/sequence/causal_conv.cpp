#include <algorithm>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {

void lower_causal_conv(const ir::Node& node, Lowering& lowering) {
  using namespace ir::causal_conv;
  constexpr int kThreads = 128;
  // A thread reads the inputs before its span again, so a span is several times as long as the usual four taps.
  constexpr int64_t kSpan = 16;
  const bool has_past = static_cast<bool>(node.inputs[kPast]);
  const int64_t span = has_past ? node.dims[kSteps] : kSpan;
  const int64_t spans = ceil_div(node.dims[kSteps], span);

  Hooks hooks(lowering.graph, lowering.target, {"causal_conv"}, kThreads);
  hooks.define("CHANNELS", node.dims[kChannels]);
  hooks.define("TAPS", node.dims[kTaps]);
  hooks.define("PAST", node.dims[kPastSteps]);
  hooks.define("KEPT", std::max(node.dims[kTaps], node.dims[kPastSteps]));
  const auto add_store = [&](const char* define, std::string_view name, const ir::Store& store) {
    hooks.define(define, static_cast<bool>(store.place));
    if (store.place) hooks.add_store(name, store, {ir::result(0, ir::DType::F32)});
  };
  add_store("OUTPUT", "store_output", node.stores[kOutput]);
  add_store("NEW_PAST", "store_past", node.stores[kNewPast]);
  hooks.write_stores();
  hooks.add_value("input", node.inputs[kInput]);
  hooks.add_value("weight", node.inputs[kWeight]);
  if (has_past) hooks.add_value("past", node.inputs[kPast]);
  hooks.add_parameter("batch", node.dims[kBatch]);
  hooks.add_parameter("steps", node.dims[kSteps]);
  hooks.add_parameter("span", span);
  hooks.add_parameter("spans", spans);
  lowering.dispatches.push_back(hooks.finish(has_past ? "causal_conv_step" : "causal_conv_chunk",
                                             ceil_div(node.dims[kBatch] * spans * node.dims[kChannels], kThreads)));
}

}  // namespace torchwick::kernels
