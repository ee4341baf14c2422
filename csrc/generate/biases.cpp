#include "generate/biases.h"

#include <algorithm>

namespace torchwick::generate {
namespace {

// Far above any score, and still finite after the least temperature.
constexpr float kForce = 1e9F;

bool ends_with(std::span<const Token> text, std::span<const Token> ending) {
  return text.size() >= ending.size() && std::ranges::equal(text.last(ending.size()), ending);
}

// The first slot at which a thought could be too long, whatever follows `text`.
int64_t deadline(const Config& config, int32_t budget, std::span<const Token> text) {
  const auto has_mark = [](std::span<const Token> before, const Tokens& mark) {
    return !mark.empty() && ends_with(before, mark);
  };
  for (size_t end = text.size(); end > 0; --end) {
    const std::span<const Token> before = text.first(end);
    if (has_mark(before, config.thought_end) || has_mark(before, config.natural_thought_end)) break;
    if (has_mark(before, config.thought_start)) return std::ssize(before) + budget;
  }
  // The next token may open one.
  return std::ssize(text) + 1 + budget;
}

// The next of the tokens that end a thought.
Token closing_token(const Config& config, std::span<const Token> text) {
  size_t written = config.thought_end.size() - 1;
  while (!ends_with(text, std::span(config.thought_end).first(written))) --written;
  return config.thought_end[written];
}

}  // namespace

bool needs_latest_tokens(const Config& config, const Sequence& sequence, int32_t last) {
  const Sampling& sampling = sequence.sampling;
  if (sampling.thinking_budget && last >= deadline(config, *sampling.thinking_budget, sequence.text)) return true;
  const auto is_unsure = [&](int32_t edge) {
    return sequence.unsure > 0 && edge > std::ssize(sequence.text) && edge <= last;
  };
  return std::ranges::any_of(sampling.biases, [&](const Bias& bias) {
    return !bias.prefix.empty() || is_unsure(bias.first) || is_unsure(bias.end);
  });
}

std::map<Token, float> biases_at(const Config& config, const Sampling& sampling, int32_t slot,
                                 std::optional<std::span<const Token>> text) {
  std::map<Token, float> values;
  for (const Bias& bias : sampling.biases) {
    const bool follows = bias.prefix.empty() || (text && ends_with(*text, bias.prefix));
    // A tokenizer may have an end token or a word that the model lacks, and so never chooses.
    const bool exists = bias.token >= 0 && bias.token < config.vocabulary;
    if (follows && exists && slot >= bias.first && slot < bias.end) values[bias.token] += bias.value;
  }
  if (text && sampling.thinking_budget && slot >= deadline(config, *sampling.thinking_budget, *text))
    values[closing_token(config, *text)] = kForce;
  return values;
}

}  // namespace torchwick::generate
