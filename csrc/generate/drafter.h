#pragma once

#include "generate/model_runner.h"
#include "generate/sampler.h"

namespace torchwick::generate {

// Guesses the next tokens with a model: a head or an assistant. Its drafts stay on the device.
//
// A head's slot s holds token s + 1 with the target's hidden state for token s. So it must follow every step, while
// that state is at hand. An assistant rests while no drafts are wanted, and then catches up.
class Drafter {
 public:
  Drafter(const Config& config, std::vector<Sequence>& sequences, Backend& backend, Capacity& capacity,
          Sampler& sampler);

  bool is_head() const { return config_.draft_method == DraftMethod::Head; }
  // How far ahead of the target's its slots are.
  int32_t lead() const { return is_head() ? 0 : 1; }

  // Has a head prefill the prompts among these spans, up to the token that a choice follows.
  void prefill(std::span<const Span> spans, int32_t least_rows);
  // Has an assistant read all that comes before these spans' choices. The host must have those tokens.
  void catch_up(std::span<const Span> answered, int32_t least_rows);
  // Reads the tokens that were accepted, at most `width` of each span, and leaves `count` drafts.
  void draft(std::span<const Span> answered, int32_t width, int32_t count, int32_t least_rows);
  void leave(int32_t sequence);

  // All usual plans, or those of `rows` that write up to `end`.
  void prepare(std::span<const int32_t> widths);
  void prepare(int32_t rows, int32_t width, int32_t end);

 private:
  void choose(const Pass& pass, int32_t number);

  const Config& config_;
  std::vector<Sequence>& sequences_;
  Sampler& sampler_;
  ModelRunner runner_;
};

}  // namespace torchwick::generate
