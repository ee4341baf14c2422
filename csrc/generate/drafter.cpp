#include "generate/drafter.h"

#include <algorithm>

namespace torchwick::generate {

Drafter::Drafter(const Config& config, std::vector<Sequence>& sequences, Backend& backend, Capacity& capacity,
                 Sampler& sampler)
    : config_(config), sequences_(sequences), sampler_(sampler), runner_(config, sequences, backend, capacity, true) {}

void Drafter::leave(int32_t sequence) {
  if (StateRows* states = runner_.states()) states->leave(sequence);
}

void Drafter::prefill(std::span<const Span> spans, int32_t least_rows) {
  std::vector<Span> prompts;
  for (Span span : spans) {
    span.count = std::min(span.count - (span.is_answered ? 1 : 0), config_.drafter_context - span.start);
    if (span.is_prefill && span.count > 0) prompts.push_back(span);
  }
  for (Pass& pass : runner_.planner().prefill(prompts, least_rows))
    runner_.run(pass, {.horizon = std::ranges::max(spans, {}, &Span::end).end()});
}

void Drafter::catch_up(std::span<const Span> answered, int32_t least_rows) {
  std::vector<Span> unread;
  for (const Span& span : answered) {
    const Sequence& sequence = sequences_[span.sequence];
    const int32_t end = sequence.computed - span.drafts;
    const int32_t start = std::min(sequence.drafter_computed, end);
    unread.push_back({span.sequence, start, end - start});
  }
  for (Pass& pass : runner_.planner().prefill(unread, least_rows))
    runner_.run(pass, {.horizon = std::ranges::max(unread, {}, &Span::end).end()});
}

void Drafter::choose(const Pass& pass, int32_t number) {
  std::vector<Choice> choices;
  choices.reserve(pass.key.rows);
  for (const Span& span : pass.spans)
    choices.push_back({.sequence = span.sequence, .number = number, .slot = span.end() + 1 + number});
  if (!config_.is_paged()) choices.resize(pass.key.rows, {config_.spare_sequence()});
  sampler_.choose_drafts(choices);
}

void Drafter::draft(std::span<const Span> answered, int32_t width, int32_t count, int32_t least_rows) {
  const size_t most = config_.projected_rows > 0 ? config_.projected_rows : answered.size();
  for (size_t first = 0; first < answered.size(); first += most) {
    std::vector<Span> spans;
    int32_t end = 0;
    for (const Span& span : answered.subspan(first, std::min(most, answered.size() - first))) {
      // Of a prompt, only the last token is left.
      const int32_t tokens = span.drafts + 1;
      spans.push_back({span.sequence, span.end() - tokens, tokens, span.row + span.count - tokens});
      end = std::max(end, spans.back().start + width + lead() + count);
    }
    Pass pass = runner_.planner().decode(PlanKind::Follow, std::move(spans), width, end, least_rows);
    // Without drafts to make, only a plain step is worth a plan that leaves out the logits.
    pass.key.keeps_scores = count > 0 || width > 1;
    runner_.run(pass);
    for (int32_t number = 0; number < count; ++number) {
      if (number > 0) {
        pass = runner_.planner().decode(PlanKind::Draft, std::move(pass.spans), 1, end, least_rows);
        pass.key.use = number;
        runner_.run(pass, {.number = number - 1});
      }
      choose(pass, number);
    }
  }
}

void Drafter::prepare(std::span<const int32_t> widths) {
  const Planner& planner = runner_.planner();
  const int32_t rows = config_.is_paged() ? std::min(config_.sequences, config_.projected_rows) : config_.sequences;
  if (StateRows* states = runner_.states()) states->prepare();
  for (Pass& pass : planner.usual_prefills()) runner_.prepare(std::move(pass));
  for (const int32_t width : widths) {
    for (Pass& pass : planner.usual_decodes(PlanKind::Follow, width, rows)) {
      if (width == 1) runner_.prepare(pass);
      pass.key.keeps_scores = true;
      runner_.prepare(std::move(pass));
    }
  }
  if (config_.most_drafts == 1) return;
  for (Pass& pass : planner.usual_decodes(PlanKind::Draft, 1, rows)) runner_.prepare(std::move(pass));
}

void Drafter::prepare(int32_t rows, int32_t width, int32_t end) {
  Pass pass = runner_.planner().decode(PlanKind::Follow, {}, width, end, rows);
  pass.key.keeps_scores = true;
  runner_.prepare(std::move(pass));
}

}  // namespace torchwick::generate
