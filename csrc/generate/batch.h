#pragma once

#include <optional>
#include <span>
#include <string>

#include "generate/config.h"

namespace torchwick::generate {

// What a scheduler wants of one step. Prefill, decoding and verifying drafts differ only in these counts.
struct Batch {
  struct Entry {
    int32_t sequence = 0;
    // The next tokens of its text. The last may be one that is still on the device.
    int32_t tokens = 1;
    // The most drafts to verify after those.
    int32_t drafts = 0;
  };

  std::vector<Entry> entries;
  // Decoding is padded to this, so that a batch can shrink without a new plan.
  int32_t least_rows = 0;
};

// Some tokens of one sequence, whose hidden states go to `row` and on.
struct Span {
  int32_t sequence = 0;
  int32_t start = 0;
  // With the drafts.
  int32_t count = 0;
  int32_t row = 0;
  int32_t drafts = 0;
  bool is_prefill = false;
  // Whether a token is chosen after it.
  bool is_answered = false;

  int32_t end() const { return start + count; }
};

enum class PlanKind : uint8_t {
  // Forward passes. `Follow` has a drafter read the tokens that were accepted, and `Draft` its own latest guess.
  Prefill,
  Decode,
  Follow,
  Draft,
  // The sampler's stages, in order.
  Project,
  KeepLogits,
  Bias,
  Penalize,
  Mask,
  Choose,
  Accept,
  Tally,
  // Of recurrent state.
  CopyState,
  ClearState,
};

// Names one plan of a module. A plan has fixed shapes, so all these sizes are buckets.
struct PlanKey {
  PlanKind kind;
  int32_t rows = 0;
  int32_t width = 0;
  // The most keys that attention may see, or the most scores that the sampler ranks.
  int32_t reach = 0;
  bool of_drafter = false;
  // For a contiguous cache that exceeds a binding: the plan serves only a capacity of `reach`.
  bool has_one_capacity = false;
  // A forward pass leaves logits, or the sampler its scores.
  bool keeps_scores = false;
  bool draws = false;
  // No part of the name: which of its runs in a step this is, where each has an input that recurs in the next step.
  int32_t use = 0;

  std::string_view kind_name() const;
  std::string name() const;
};

// One forward pass. It has a row for each span, unless it is packed: then their tokens lie end to end in one row.
struct Pass {
  PlanKey key;
  std::vector<Span> spans = {};
  bool is_packed = false;
  // The snapshot that takes its recurrent state afterwards.
  std::optional<int32_t> snapshot = {};
};

// What a step gave one entry of its batch.
struct Outcome {
  int32_t sequence = 0;
  // The drafts that were right, and one token more. None if more of the prompt is to come.
  Tokens tokens = {};
  // How many were verified.
  int32_t drafts = 0;
  // Its scores were not finite, or allowed no token.
  bool has_failed = false;
};

using Result = std::vector<Outcome>;

}  // namespace torchwick::generate
