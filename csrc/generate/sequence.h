#pragma once

#include <array>
#include <map>
#include <optional>

#include "generate/config.h"
#include "generate/lookup.h"

// A token's *slot* is its place in its sequence's text and KV cache, counting any padding on the left. Its *position*
// is what the model is told, which is the slot plus an offset.
namespace torchwick::generate {

// Is added to a token's score where the text ends with `prefix`, and the token's slot is from `first` to before `end`.
struct Bias {
  Token token = 0;
  float value = 0;
  Tokens prefix = {};
  int32_t first = 0;
  int32_t end = kNoLimit;
};

// In the order in which they apply.
struct Sampling {
  std::vector<Bias> biases = {};
  std::optional<int32_t> thinking_budget = {};
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // The repetition penalty ignores the slots before this.
  int32_t penalized_from = 0;
  // A bit for each token that may be chosen, or empty for all.
  std::vector<uint32_t> allowed = {};
  // Zero is greedy.
  float temperature = 0;
  // vLLM applies min-p before the other filters, and transformers after them.
  float min_p_first = 0;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p_last = 0;

  // The noise for token t at slot s is number `counter + s * stride + t` of the seed's stream, whatever the batch is.
  int64_t seed = 0;
  int64_t counter = 0;
  int64_t stride = 0;

  // For the caller's hook: the logits before any of the above, and the scores after all of it.
  bool keeps_logits = false;
  bool keeps_scores = false;

  bool has_penalties() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
};

// Some models give each token a position along several axes.
constexpr size_t kMostAxes = 4;

// The slots of a picture's tokens, whose passes the caller runs.
struct Picture {
  int32_t first = 0;
  int32_t end = 0;
  // For the text that comes just before it.
  int32_t offset_before = 0;
};

// A sequence as its caller describes it.
struct Request {
  Tokens text = {};
  int32_t prompt_length = 0;
  int32_t max_length = kNoLimit;
  // The slots that the cache holds. In a session this counts those of queued passes, and takes their drafts as right.
  int32_t computed = 0;
  // The first slot that is not padding.
  int32_t start = 0;
  std::array<int32_t, kMostAxes> offsets = {};
  Sampling sampling = {};
  std::vector<Picture> pictures = {};
  // The slots of the second text of a pair.
  std::array<int32_t, 2> second_text = {};
  // A drafter with a cache attends from this slot on, and has filled so many.
  int32_t drafter_start = 0;
  int32_t drafter_computed = 0;
};

// A sequence in a session. `text` has the tokens that the host has read back.
struct Sequence : Request {
  // Zero for a free row. It keeps a late token from going to the row's next sequence.
  uint64_t serial = 0;
  // It may share cached blocks that another sequence fills in the same batch, so its first pass is one of prefill.
  bool is_new = true;
  // Whether the device has its length and its latest token.
  bool is_on_device = false;
  // The drafts among `computed` that may yet turn out wrong.
  int32_t unsure = 0;

  // By table.
  std::vector<std::vector<int32_t>> blocks = {};
  // By the count of slots after which each is to be saved.
  std::map<int32_t, int32_t> snapshots_due = {};
  // The place of its LoRA adapter on the device, or zero.
  int32_t adapter = 0;
  // If set, passes read this token in place of the one that was chosen.
  std::optional<Token> forced = {};

  // How many drafts are ready for its next pass, and those of them that the host has.
  int32_t drafted = 0;
  Tokens drafts = {};
  std::optional<Lookup> lookup = {};
  // Whether an assistant has read the latest token, or will have when the queued steps are done.
  bool drafter_follows = false;

  int32_t pictures_end() const { return pictures.empty() ? 0 : pictures.back().end; }
};

}  // namespace torchwick::generate
