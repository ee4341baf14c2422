#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace torchwick::ir {

// The kinds of kernel. Each names its dimensions, inputs and stores below, and has a row in the table of `rules_of`.
enum class Family : uint8_t {
  Map,
  Reduce,
  Scan,
  Merge,
  Select,
  Matmul,
  Attention,
  Recurrence,
  CausalConv,
  Convolution,
  FilterGradient,
  QueryGradient,
  KeyGradient
};

// Reduce folds each row with `Node::combine`, and Scan yields that fold's running values. Merge takes rows made of
// sorted runs, and yields where in its row each key goes when pairs of runs are merged. Select takes i32 keys, and
// stores only for the `Node::kept` largest of each row, earlier ones winning ties. It yields how many of those precede.
namespace rowwise {
enum Dim : uint8_t { kRows, kLength };
// One workgroup selects from a row.
constexpr int64_t kMaxSelectedLength = 1 << 20;
}  // namespace rowwise

// Result k is the product of the left operand with input k, for any k from kRight on. Result kRowSum is the sum of that
// input, if present, along each row. Each store takes right operands with as many columns as it has itself.
// kRowIsUsed, if present, holds for some first rows of each batch. A kernel may leave anything in the others.
namespace matmul {
enum Dim : uint8_t { kBatch, kRows, kColumns, kDepth };
enum Input : uint8_t { kLeft, kRowSum, kRowIsUsed, kRight };
}  // namespace matmul

// Query heads come in groups that share one head of keys and values. A query sees the keys from kFirstKey to before
// kEndKey, with kMask added to its scores. The node can also append a key and a value for each query to the
// tensors that it reads, and kQuery and kNewKey may use result 0: their head's sum of kQuerySum or kNewKeySum.
// kScore, if present, makes a score of result 0, the scaled product. kSink is the score of one more key, whose value is
// 0.
namespace attention {
enum Dim : uint8_t { kBatch, kHeads, kGroup, kQueries, kKeys, kDepth, kValueDepth };
enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kFirstKey,
  kEndKey,
  kQuerySum,
  kNewKey,
  kNewKeySum,
  kNewValue,
  kScore,
  kSink,
  kInputCount
};
enum Output : uint8_t { kOutput, kLogSumExp, kKeyAppend, kValueAppend, kOutputCount };
// Both depths are multiples of 4, and at most this.
constexpr int64_t kMaxDepth = 512;

// The backward pass is two families with the same dimensions and the same first four inputs. For a query and a key,
//   weight = kBoost * exp(kScale * query.key + kMask - kShift);  slope = weight * (scale * kGradient.value - kBalance)
// QueryGradient stores each query's sum of slope * key. KeyGradient stores each key's sum of slope * query, and of
// weight * kGradient. Such a sum goes from kFirstOther to before kEndOther. Operands, weights and slopes are all f16.
enum GradientInput : uint8_t {
  kGradient = kMask + 1,
  kScale,
  kShift,
  kBoost,
  kBalance,
  kFirstOther,
  kEndOther,
  kGradientInputCount
};
// They need subgroup matrices of f16, depths that are multiples of 8, this many bindings, and so much workgroup memory.
constexpr int kGradientBindings = 16;
constexpr int64_t kGradientBytesOfADepth = 192;
}  // namespace attention

// Linear attention. Each head has a matrix S as its state, with a row for each element of a value. A step does this:
//   S *= exp(log_decay);  S += (value - erasure * (S key)) key^T;  output = scale * (S query)
// The erasure makes it the delta rule. Without a kState, S starts at zero. With a kNormEpsilon, which is a constant,
// each query and key is first scaled to length 1. A node of few steps may have a kOutputTerm, in result 0, the output.
// kOutput may then use result 1, its head's sum of that term. kColumnLogDecay takes the place of kLogDecay where each
// column of S has a decay of its own.
namespace recurrence {
enum Dim : uint8_t { kBatch, kSteps, kHeads, kDepth, kValueDepth };
enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kLogDecay,
  kErasure,
  kState,
  kNormEpsilon,
  kOutputTerm,
  kColumnLogDecay,
  kInputCount
};
enum Output : uint8_t { kOutput, kFinalState };
// The depth is a multiple of 4. The steps keep a thread's loops within lavapipe's limit.
constexpr int64_t kMaxDepth = 512;
constexpr int64_t kMaxSteps = 512;
}  // namespace recurrence

// Each channel's output weighs that channel's latest inputs, with the last tap on the present one. kPast, if present,
// holds the inputs from before the first step, and kNewPast gets as many from up to the last. Earlier ones are zero.
namespace causal_conv {
enum Dim : uint8_t { kBatch, kSteps, kChannels, kTaps, kPastSteps };
enum Input : uint8_t { kInput, kWeight, kPast };
enum Output : uint8_t { kOutput, kNewPast };
// A thread keeps the taps and the past in registers.
constexpr int64_t kMaxTaps = 16;
}  // namespace causal_conv

// A Convolution slides filters over its input, which is zero outside its edges. A FilterGradient multiplies the same
// windows with the gradient of that output, and sums over the batch and the places. Each of kSources, kPlaces and kTaps
// is kMostAxes dimensions, of which those past `Node::slides` are 1. The channels come last in every domain.
namespace convolution {
constexpr uint8_t kMostAxes = 3;
// With a multiple of this many kInputs, a node runs as a tiled matmul.
constexpr int64_t kChannelUnit = 8;
enum Dim : uint8_t {
  kBatch,
  kGroups,
  kInputs,
  kOutputs,
  kSources,
  kPlaces = kSources + kMostAxes,
  kTaps = kPlaces + kMostAxes,
  kDimCount = kTaps + kMostAxes
};
// kFactor is the filters, or the gradient.
enum Input : uint8_t { kInput, kFactor };

// Along one axis, a place's tap reads the source `place * stride + tap * dilation - padding`. Only the stride must be
// positive.
struct Slide {
  int64_t stride;
  int64_t dilation;
  int64_t padding;
};
}  // namespace convolution

// Some of a family's dimensions, outermost first. Together they number the elements of an input or a store.
using Dims = std::vector<uint8_t>;

// What an input can afford to compute, given how often its kernel evaluates it for one element.
// `Repeated` is any work, even where a broadcast repeats it: the kernel does far more than that with each element.
enum class Budget : uint8_t { View, Cheap, Any, Repeated };

struct InputRule {
  Dims dims;
  Budget budget;
  // Whether the kernel loads it 16 bytes at a time, which takes a binding of its own.
  bool in_packets = false;
};

struct StoreRule {
  Dims dims;
  // Whether pointwise work that reads its result may move into it.
  bool takes_epilogue = false;
  // Whether the kernel can do without it.
  bool is_optional = false;
  // An input that may load from the memory that this writes, because the kernel orders the two.
  std::optional<uint8_t> overwrites = {};
};

// All that the compiler knows of a family. Where a node has more inputs or stores than rules, the last rule repeats.
struct FamilyRules {
  std::vector<InputRule> inputs;
  std::vector<StoreRule> stores;
  // Whether a store's position says what it is. Otherwise any may be removed, and the rest close up.
  bool stores_have_roles = false;
  // A node that is too large cannot be cut along these.
  Dims whole = {};
  // The parts of a cut along this one must be added up.
  std::optional<uint8_t> summed = {};
};

const FamilyRules& rules_of(Family family);

}  // namespace torchwick::ir
