#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "generate/biases.h"
#include "generate/buckets.h"

namespace torchwick::generate {
namespace {

constexpr size_t kBiasesAtOnce = 1024;
constexpr int16_t kLargestTally = std::numeric_limits<int16_t>::max();

size_t mask_words(const Config& config) { return ceil_div(config.vocabulary, 32); }

int32_t ranked_bucket(int32_t ranked, int32_t vocabulary) {
  const auto bucket = std::ranges::lower_bound(kRankedScores, ranked);
  return bucket == kRankedScores.end() ? vocabulary : std::min(*bucket, vocabulary);
}

}  // namespace

Sampler::Sampler(const Config& config, const std::vector<Sequence>& sequences, Backend& backend, Hook hook)
    : config_(config), sequences_(sequences), backend_(backend), hook_(std::move(hook)) {}

// A token's tally is 0 if the text lacks it, or else 1 more than its count in the reply.
void Sampler::start(int32_t sequence) {
  const Sequence& own = sequences_[sequence];
  if (!own.sampling.has_penalties()) return;
  std::vector<int16_t> tallies(tally_width(config_));
  for (int32_t slot = own.sampling.penalized_from; slot < std::ssize(own.text); ++slot) {
    int16_t& tally = tallies[std::clamp(own.text[slot], 0, config_.vocabulary - 1)];
    tally = std::max<int16_t>(tally, 1);
    if (slot >= own.prompt_length && tally < kLargestTally) ++tally;
  }
  backend_.write(kTallies, sequence * std::ssize(bytes_of(tallies)), bytes_of(tallies));
}

const Sampling& Sampler::sampling_of(const Choice& choice) const {
  static const Sampling greedy;
  return choice.sequence == config_.spare_sequence() ? greedy : sequences_[choice.sequence].sampling;
}

ChoiceRow Sampler::row_of(const Choice& choice, bool is_draft) const {
  const Sampling& own = sampling_of(choice);
  return {.seed = own.seed,
          .counter = own.counter,
          .stride = own.stride,
          .sequence = choice.sequence,
          .number = choice.number,
          .row = choice.row,
          .column = (is_draft ? SequenceRow::kTokens + 1 : SequenceRow::chosen(config_)) + choice.number,
          .top_k = own.top_k < config_.vocabulary ? own.top_k : 0,
          .repetition = own.repetition_penalty,
          .presence = own.presence_penalty,
          .frequency = own.frequency_penalty,
          .temperature = own.temperature,
          .log_min_p_first = std::log(own.min_p_first),
          .top_p = own.top_p,
          .log_min_p_last = std::log(own.min_p_last)};
}

void Sampler::add_biases(std::span<const Choice> choices, bool has_text) {
  std::vector<BiasRow> rows;
  Tokens with_drafts;
  for (int32_t row = 0; const Choice& choice : choices) {
    const int32_t first = config_.vocabulary * row++;
    const Sampling& sampling = sampling_of(choice);
    if (sampling.biases.empty() && !sampling.thinking_budget) continue;
    const Sequence& sequence = sequences_[choice.sequence];
    std::optional<std::span<const Token>> text;
    if (has_text) text = sequence.text;
    if (has_text && choice.number > 0) {
      with_drafts = sequence.text;
      with_drafts.insert(with_drafts.end(), sequence.drafts.begin(), sequence.drafts.begin() + choice.number);
      text = with_drafts;
    }
    for (const auto& [token, value] : biases_at(config_, sampling, choice.slot, text))
      rows.push_back({first + token, value});
  }
  if (rows.empty()) return;
  // A place that repeats gets its bias once.
  rows.resize(round_up(std::ssize(rows), kBiasesAtOnce), BiasRow(rows.back()));
  for (size_t first = 0; first < rows.size(); first += kBiasesAtOnce)
    backend_.run({PlanKind::Bias, kBiasesAtOnce}, std::as_bytes(std::span(rows).subspan(first, kBiasesAtOnce)));
}

void Sampler::mask(std::span<const Choice> choices, int32_t rows) {
  const auto is_free = [&](const Choice& choice) {
    return choice.grammar.empty() && sampling_of(choice).allowed.empty();
  };
  if (std::ranges::all_of(choices, is_free)) return;
  const size_t width = mask_words(config_);
  std::vector<uint32_t> words(rows * width, ~0U);
  for (size_t row = 0; row < choices.size(); ++row) {
    for (const std::span<const uint32_t> bits : {choices[row].grammar, std::span(sampling_of(choices[row]).allowed)}) {
      for (size_t word = 0; word < std::min(width, bits.size()); ++word) words[row * width + word] &= bits[word];
    }
  }
  backend_.run({PlanKind::Mask, rows}, bytes_of(words));
}

// Top-p needs the scores in order: those that top-k leaves, or else all.
PlanKey Sampler::choosing(std::span<const Choice> choices, int32_t rows) const {
  PlanKey key{PlanKind::Choose, rows};
  for (const Choice& choice : choices) {
    const Sampling& own = sampling_of(choice);
    if (own.temperature == 0) continue;
    const bool has_top_k = own.top_k > 0 && own.top_k < config_.vocabulary;
    const int32_t ranked = has_top_k ? own.top_k : (own.top_p < 1 ? config_.vocabulary : 0);
    key.reach = std::max(key.reach, ranked_bucket(ranked, config_.vocabulary));
    key.draws = true;
    key.keeps_scores |= own.keeps_scores;
  }
  return key;
}

void Sampler::run_stages(std::span<const Choice> choices, bool has_text, bool is_draft) {
  const auto count = static_cast<int32_t>(choices.size());
  const int32_t rows = config_.projected_rows > 0 ? token_bucket(count) : count;
  std::vector<ChoiceRow> settings;
  for (const Choice& choice : choices) settings.push_back(row_of(choice, is_draft));
  settings.resize(rows, row_of({config_.spare_sequence()}, is_draft));
  const auto any = [&](auto property) {
    return std::ranges::any_of(choices,
                               [&](const Choice& choice) { return std::invoke(property, sampling_of(choice)); });
  };
  const bool keeps_logits = !is_draft && any(&Sampling::keeps_logits);

  const int32_t use = is_draft ? 1 + choices[0].number : 0;
  PlanKey choice = choosing(choices, rows);
  choice.use = use;

  if (config_.projected_rows > 0 && !is_draft) backend_.run({PlanKind::Project, rows}, bytes_of(settings));
  if (keeps_logits) backend_.run({PlanKind::KeepLogits, rows}, {});
  add_biases(choices, has_text);
  if (any(&Sampling::has_penalties))
    backend_.run({.kind = PlanKind::Penalize, .rows = rows, .use = use}, bytes_of(settings));
  mask(choices, rows);
  backend_.run(choice, bytes_of(settings));
  if (keeps_logits || (!is_draft && any(&Sampling::keeps_scores))) hook_(choices);
}

void Sampler::choose(std::span<const Choice> choices, bool has_text) {
  const size_t most = config_.projected_rows > 0 ? config_.projected_rows : choices.size();
  for (size_t first = 0; first < choices.size(); first += most)
    run_stages(choices.subspan(first, std::min(most, choices.size() - first)), has_text, false);
}

void Sampler::choose_drafts(std::span<const Choice> choices) { run_stages(choices, false, true); }

void Sampler::run_over(PlanKind kind, std::span<const Span> spans, int32_t width, int32_t least_rows) {
  const auto count = static_cast<int32_t>(spans.size());
  const int32_t rows = config_.is_paged() ? token_bucket(count) : std::max(count, least_rows);
  // Of a prompt, only the last token counts here.
  std::vector<Span> rounds(spans.begin(), spans.end());
  for (Span& round : rounds) round = {.sequence = round.sequence, .count = round.drafts + 1};
  backend_.run({kind, rows, width},
               bytes_of(Inputs(config_, sequences_).rows(rounds, rows, config_.spare_sequence(), false)));
}

void Sampler::accept(std::span<const Span> spans, int32_t width, int32_t least_rows) {
  run_over(PlanKind::Accept, spans, width, least_rows);
}

void Sampler::tally(std::span<const Span> spans, int32_t width, int32_t least_rows) {
  if (std::ranges::any_of(spans, [&](const Span& span) { return sequences_[span.sequence].sampling.has_penalties(); }))
    run_over(PlanKind::Tally, spans, width, least_rows);
}

void Sampler::prepare(std::span<const int32_t> widths) {
  const bool projects = config_.projected_rows > 0;
  backend_.prepare({PlanKind::Bias, kBiasesAtOnce}, kBiasesAtOnce * sizeof(BiasRow));
  std::vector<int32_t> row_counts = buckets_up_to(config_.projected_rows, token_bucket);
  if (!projects) row_counts.assign(widths.begin(), widths.end());
  for (const int32_t rows : row_counts) {
    const size_t bytes = rows * sizeof(ChoiceRow);
    for (const PlanKind kind : {PlanKind::Penalize, PlanKind::Choose}) backend_.prepare({kind, rows}, bytes);
    if (projects) {
      backend_.prepare({PlanKind::Project, rows}, bytes);
      backend_.prepare({PlanKind::KeepLogits, rows}, 0);
    }
    backend_.prepare({PlanKind::Mask, rows}, rows * mask_words(config_) * sizeof(uint32_t));
    for (const int32_t ranked : {kRankedScores[0], kRankedScores[1], kRankedScores[2], config_.vocabulary})
      backend_.prepare(
          {.kind = PlanKind::Choose, .rows = rows, .reach = std::min(ranked, config_.vocabulary), .draws = true},
          bytes);
  }
  for (const int32_t rows : buckets_up_to(config_.sequences, token_bucket)) {
    for (const int32_t width : widths) {
      for (const PlanKind kind : {PlanKind::Accept, PlanKind::Tally})
        backend_.prepare({kind, rows, width}, rows * sizeof(DecodeRow));
    }
  }
}

}  // namespace torchwick::generate
