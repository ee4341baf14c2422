#pragma once

#include <cstddef>
#include <string_view>

#include "generate/batch.h"
#include "generate/sequence.h"

// The words that the host and a session's plans exchange. The tracer takes each record's fields by the names here.
namespace torchwick::generate {

// The variables that the host reads or writes.
constexpr std::string_view kSequences = "@sequences";
constexpr std::string_view kTables = "@tables";
constexpr std::string_view kTallies = "@tallies";
// How the names of recurrent states start.
constexpr std::string_view kRecurrentState = "@state.";

// A sequence's row of `kSequences`. The device moves it on, so a step can be queued before the last one is read.
struct SequenceRow {
  // The slots that are filled.
  static constexpr int32_t kLength = 0;
  // How many tokens the latest step added.
  static constexpr int32_t kAccepted = 1;
  // The latest token, and then the drafts.
  static constexpr int32_t kTokens = 2;

  // What was chosen after each of those. -1 where nothing could be.
  static int32_t chosen(const Config& config) { return kTokens + config.most_drafts + 1; }
  static int32_t width(const Config& config) { return chosen(config) + config.most_drafts + 1; }
};

// A row of `kTables`, with room for drafts past the end of the context.
int32_t table_width(const Config& config);
// A row of `kTallies`, in whole words.
inline int32_t tally_width(const Config& config) { return config.vocabulary + config.vocabulary % 2; }

// Starts the input of every forward pass.
struct PassHeader {
  static constexpr std::string_view kFields = "capacity horizon number";

  int32_t capacity = 0;
  // The slots that will be filled once the prompt has been prefilled.
  int32_t horizon = 0;
  // Which of its drafts a drafter reads.
  int32_t number = 0;
};

// One for each token of a pass of prefill. A packed pass then lists, for each of its blocks, the place in a table.
struct PrefillToken {
  static constexpr std::string_view kFields = "token is_token sequence slot start end base row adapter type offsets";

  Token token = 0;
  int32_t is_token = 0;
  int32_t sequence = 0;
  int32_t slot = 0;
  // It sees the slots from `start` to before `end`, which lie `base` further on in a packed pass.
  int32_t start = 0;
  int32_t end = 1;
  int32_t base = 0;
  int32_t row = 0;
  int32_t adapter = 0;
  // 1 in the second text of a pair.
  int32_t type = 0;
  std::array<int32_t, kMostAxes> offsets = {};
};

// One for each row of any other pass, and of `Accept` and `Tally`. These do not change from one step to the next.
struct DecodeRow {
  static constexpr std::string_view kFields = "sequence count start room row adapter forced offsets";

  int32_t sequence = 0;
  // Zero for padding.
  int32_t count = 0;
  int32_t start = 0;
  // The slots that it may write.
  int32_t room = 0;
  int32_t row = 0;
  int32_t adapter = 0;
  Token forced = -1;
  std::array<int32_t, kMostAxes> offsets = {};
};

// One for each row of logits. Its three groups of fields are i32, i64 and f32.
struct ChoiceRow {
  static constexpr std::string_view kFields = "sequence number row column top_k";
  static constexpr std::string_view kLongFields = "seed counter stride";
  static constexpr std::string_view kRealFields =
      "repetition presence frequency temperature log_min_p_first top_p log_min_p_last";

  int64_t seed = 0;
  int64_t counter = 0;
  int64_t stride = 0;

  int32_t sequence = 0;
  // How many drafts come before it.
  int32_t number = 0;
  // Of the hidden states.
  int32_t row = 0;
  // Where in its sequence's row the token goes.
  int32_t column = SequenceRow::kTokens;
  int32_t top_k = 0;

  float repetition = 1;
  float presence = 0;
  float frequency = 0;
  float temperature = 0;
  float log_min_p_first = 0;
  float top_p = 1;
  float log_min_p_last = 0;
};

struct BiasRow {
  // Among all rows of logits.
  int32_t place;
  float value;
};

using Input = std::vector<std::byte>;

template <class Record>
std::span<const std::byte> bytes_of(const std::vector<Record>& records) {
  return std::as_bytes(std::span(records));
}

// Writes the inputs of forward passes.
class Inputs {
 public:
  Inputs(const Config& config, const std::vector<Sequence>& sequences) : config_(config), sequences_(sequences) {}

  Input of(const Pass& pass, PassHeader header) const;
  // Padding is `spare`'s.
  std::vector<DecodeRow> rows(std::span<const Span> spans, int32_t count, int32_t spare, bool of_drafter) const;

 private:
  int32_t padding_sequence() const;
  PrefillToken token_at(const Span& span, int32_t column, bool of_drafter) const;
  void add_prefill(const Pass& pass, Input& input) const;

  const Config& config_;
  const std::vector<Sequence>& sequences_;
};

}  // namespace torchwick::generate
