#pragma once

#include <functional>

#include "generate/backend.h"
#include "generate/inputs.h"

namespace torchwick::generate {

// One token to choose, from one row of logits.
struct Choice {
  // The spare one, for padding.
  int32_t sequence = 0;
  // How many drafts come before it.
  int32_t number = 0;
  // Of the hidden states.
  int32_t row = 0;
  // It may be too high while earlier drafts have not been read back.
  int32_t slot = 0;
  // A bit for each token that a grammar allows, if there is one.
  std::span<const uint32_t> grammar = {};
};

// Turns logits into tokens, which stay on the device. Each row has its own settings.
//
// Each stage is a plan that changes the logits in place, and runs only if some row needs it.
class Sampler {
 public:
  // Is called while the logits of these choices are on the device, if a sequence keeps them or its scores.
  using Hook = std::function<void(std::span<const Choice>)>;

  Sampler(const Config& config, const std::vector<Sequence>& sequences, Backend& backend, Hook hook);

  // Uploads the counts that a sequence's penalties go by.
  void start(int32_t sequence);
  // Pass `has_text` if the host has all the tokens and drafts that come before.
  void choose(std::span<const Choice> choices, bool has_text);
  // A drafter draws with the target's settings and noise, so from similar logits it mostly gets the same token.
  void choose_drafts(std::span<const Choice> choices);
  // Takes each span's drafts while they equal what was chosen, and one token more.
  void accept(std::span<const Span> spans, int32_t width, int32_t least_rows);
  // Counts those for the penalties.
  void tally(std::span<const Span> spans, int32_t width, int32_t least_rows);

  // For a session with a paged cache, or with one sequence.
  void prepare(std::span<const int32_t> widths);

 private:
  const Sampling& sampling_of(const Choice& choice) const;
  ChoiceRow row_of(const Choice& choice, bool is_draft) const;
  void add_biases(std::span<const Choice> choices, bool has_text);
  void mask(std::span<const Choice> choices, int32_t rows);
  PlanKey choosing(std::span<const Choice> choices, int32_t rows) const;
  void run_stages(std::span<const Choice> choices, bool has_text, bool is_draft);
  void run_over(PlanKind kind, std::span<const Span> spans, int32_t width, int32_t least_rows);

  const Config& config_;
  const std::vector<Sequence>& sequences_;
  Backend& backend_;
  Hook hook_;
};

}  // namespace torchwick::generate
