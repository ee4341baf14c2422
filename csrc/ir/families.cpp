#include "ir/families.h"

namespace torchwick::ir {
namespace {

FamilyRules rowwise_rules(Family family) {
  using namespace rowwise;
  const Dims all = {kRows, kLength};
  if (family == Family::Map) return {.inputs = {}, .stores = {{{kRows}}}};
  if (family == Family::Merge || family == Family::Select)
    return {.inputs = {{all, Budget::View}}, .stores = {{all}}, .whole = {kLength}};
  if (family == Family::Scan) {
    return {.inputs = {{all, Budget::Any}}, .stores = {{.dims = all, .takes_epilogue = true}}, .whole = {kLength}};
  }
  return {.inputs = {{all, Budget::Any}}, .stores = {{.dims = {kRows}, .takes_epilogue = true}}, .summed = kLength};
}

FamilyRules matmul_rules() {
  using namespace matmul;
  const InputRule left = {.dims = {kBatch, kRows, kDepth}, .budget = Budget::View, .in_packets = true};
  const InputRule row_is_used = {.dims = {kBatch, kRows}, .budget = Budget::Cheap, .in_packets = true};
  const InputRule right = {.dims = {kBatch, kColumns, kDepth}, .budget = Budget::View, .in_packets = true};
  return {.inputs = {left, left, row_is_used, right},
          .stores = {{.dims = {kBatch, kRows, kColumns}, .takes_epilogue = true}},
          .summed = kDepth};
}

FamilyRules attention_rules() {
  using namespace attention;
  const Dims rows = {kBatch, kHeads, kGroup, kQueries};
  const Dims queries = {kBatch, kHeads, kGroup, kQueries, kDepth};
  const Dims new_key = {kBatch, kHeads, kQueries, kDepth};
  const Dims new_value = {kBatch, kHeads, kQueries, kValueDepth};
  FamilyRules rules{.inputs = std::vector<InputRule>(kInputCount),
                    .stores = std::vector<StoreRule>(kOutputCount),
                    .stores_have_roles = true,
                    .whole = {kKeys, kDepth, kValueDepth}};
  rules.inputs[kQuery] = {queries, Budget::Any};
  rules.inputs[kKey] = {.dims = {kBatch, kHeads, kKeys, kDepth}, .budget = Budget::View, .in_packets = true};
  rules.inputs[kValue] = {.dims = {kBatch, kHeads, kKeys, kValueDepth}, .budget = Budget::View, .in_packets = true};
  rules.inputs[kMask] = rules.inputs[kScore] = {{kBatch, kHeads, kGroup, kQueries, kKeys}, Budget::Cheap};
  rules.inputs[kFirstKey] = rules.inputs[kEndKey] = rules.inputs[kSink] = {rows, Budget::Cheap};
  rules.inputs[kQuerySum] = {queries, Budget::Cheap};
  rules.inputs[kNewKey] = rules.inputs[kNewKeySum] = {new_key, Budget::Cheap};
  rules.inputs[kNewValue] = {new_value, Budget::Cheap};
  rules.stores[kOutput] = {.dims = {kBatch, kHeads, kGroup, kQueries, kValueDepth}, .takes_epilogue = true};
  rules.stores[kLogSumExp] = {.dims = rows, .is_optional = true};
  rules.stores[kKeyAppend] = {.dims = new_key, .overwrites = kKey};
  rules.stores[kValueAppend] = {.dims = new_value, .overwrites = kValue};
  return rules;
}

FamilyRules attention_gradient_rules(Family family) {
  using namespace attention;
  const bool by_keys = family == Family::KeyGradient;
  const FamilyRules forward = attention_rules();
  const Dims rows = forward.stores[kLogSumExp].dims;
  FamilyRules rules{.inputs = std::vector<InputRule>(kGradientInputCount, {rows, Budget::Cheap}),
                    .stores = {{forward.inputs[kQuery].dims}},
                    .stores_have_roles = true,
                    .whole = forward.whole};
  for (const Input input : {kKey, kValue, kMask}) rules.inputs[input] = forward.inputs[input];
  rules.inputs[kQuery] = {.dims = forward.inputs[kQuery].dims, .budget = Budget::View, .in_packets = true};
  rules.inputs[kGradient] = {.dims = forward.stores[kOutput].dims, .budget = Budget::View, .in_packets = true};
  if (!by_keys) return rules;
  rules.inputs[kFirstOther] = rules.inputs[kEndOther] = {{kBatch, kHeads, kKeys}, Budget::Cheap};
  rules.stores = {{forward.inputs[kKey].dims}, {forward.inputs[kValue].dims}};
  rules.whole = {kGroup, kQueries, kDepth, kValueDepth};
  return rules;
}

FamilyRules recurrence_rules() {
  using namespace recurrence;
  const Dims steps = {kBatch, kSteps, kHeads};
  const Dims values = {kBatch, kSteps, kHeads, kValueDepth};
  const Dims state = {kBatch, kHeads, kValueDepth, kDepth};
  FamilyRules rules{.inputs = std::vector<InputRule>(kInputCount),
                    .stores = {{.dims = values, .takes_epilogue = true, .is_optional = true},
                               {.dims = state, .takes_epilogue = true, .is_optional = true, .overwrites = kState}},
                    .stores_have_roles = true,
                    .whole = {kSteps, kDepth, kValueDepth}};
  rules.inputs[kQuery] = rules.inputs[kKey] = {{kBatch, kSteps, kHeads, kDepth}, Budget::Cheap};
  rules.inputs[kColumnLogDecay] = rules.inputs[kKey];
  rules.inputs[kValue] = {values, Budget::Repeated};
  rules.inputs[kOutputTerm] = {values, Budget::Any};
  rules.inputs[kLogDecay] = rules.inputs[kErasure] = rules.inputs[kNormEpsilon] = {steps, Budget::Any};
  rules.inputs[kState] = {.dims = state, .budget = Budget::Cheap, .in_packets = true};
  return rules;
}

FamilyRules causal_conv_rules() {
  using namespace causal_conv;
  const Dims steps = {kBatch, kSteps, kChannels};
  const Dims past = {kBatch, kChannels, kPastSteps};
  return {.inputs = {{steps, Budget::Any}, {{kChannels, kTaps}, Budget::Cheap}, {past, Budget::Cheap}},
          .stores = {{.dims = steps, .takes_epilogue = true, .is_optional = true},
                     {.dims = past, .takes_epilogue = true, .is_optional = true, .overwrites = kPast}},
          .stores_have_roles = true,
          .whole = {kSteps, kTaps, kPastSteps}};
}

FamilyRules convolution_rules(Family family) {
  using namespace convolution;
  const Dims input = {kBatch, kSources, kSources + 1, kSources + 2, kGroups, kInputs};
  const Dims filters = {kGroups, kOutputs, kTaps, kTaps + 1, kTaps + 2, kInputs};
  const Dims output = {kBatch, kPlaces, kPlaces + 1, kPlaces + 2, kGroups, kOutputs};
  const bool forward = family == Family::Convolution;
  return {.inputs = {{.dims = input, .budget = Budget::View, .in_packets = true},
                     {.dims = forward ? filters : output, .budget = Budget::View, .in_packets = true}},
          .stores = {{.dims = forward ? output : filters, .takes_epilogue = true}}};
}

}  // namespace

const FamilyRules& rules_of(Family family) {
  // In the order of the enum.
  static const std::vector<FamilyRules> kRules = {
      rowwise_rules(Family::Map),
      rowwise_rules(Family::Reduce),
      rowwise_rules(Family::Scan),
      rowwise_rules(Family::Merge),
      rowwise_rules(Family::Select),
      matmul_rules(),
      attention_rules(),
      recurrence_rules(),
      causal_conv_rules(),
      convolution_rules(Family::Convolution),
      convolution_rules(Family::FilterGradient),
      attention_gradient_rules(Family::QueryGradient),
      attention_gradient_rules(Family::KeyGradient),
  };
  return kRules.at(static_cast<size_t>(family));
}

}  // namespace torchwick::ir
