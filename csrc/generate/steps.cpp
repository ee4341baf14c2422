// Queues a session's steps.

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "generate/biases.h"
#include "generate/session.h"

namespace torchwick::generate {

// A lookup needs the latest tokens. The host waits for those only if the text that it has gives a match.
void Session::look_up_drafts(const Batch& batch) {
  const auto has_match = [&](const Batch::Entry& entry) {
    return entry.drafts > 0 && sequences_.at(entry.sequence).lookup->has_match();
  };
  DraftPolicy& policy = speculation_.policy(batch.entries.size());
  const auto wanted = [&] { return std::ranges::any_of(batch.entries, has_match) ? policy.drafts() : 0; };
  if (wanted() > 0) catch_up();
  const int32_t count = wanted();
  for (const Batch::Entry& entry : batch.entries) {
    Sequence& sequence = sequences_[entry.sequence];
    // Rows in lockstep verify as many as each other, so one without a match gets any.
    sequence.drafted = has_match(entry) || config_.is_lockstep ? count : 0;
    if (sequence.drafted == 0) continue;
    sequence.drafts = has_match(entry) ? sequence.lookup->drafts(count) : Tokens(count);
    sequence.is_on_device = false;
  }
}

Span Session::span_for(const Batch::Entry& entry, int32_t row) {
  Sequence& sequence = sequences_.at(entry.sequence);
  Span span{entry.sequence, sequence.computed, entry.tokens, row};
  span.is_answered = span.end() >= std::ssize(sequence.text);
  // A decode step would take an end token that closes a prompt for the end of the reply.
  const bool closes_prompt = !config_.is_paged() && span.start < sequence.prompt_length;
  span.is_prefill = sequence.is_new || closes_prompt || entry.tokens != 1 || !span.is_answered ||
                    span.start < sequence.pictures_end() || sequence.snapshots_due.contains(span.end());
  const bool needs_text = span.is_prefill || !sequence.is_on_device;
  if (sequence.serial == 0 || (needs_text && span.end() > std::ssize(sequence.text))) {
    fail("sequence {} has {} tokens, and a batch asks for those up to {}", entry.sequence, sequence.text.size(),
         span.end());
  }
  span.drafts = span.is_prefill ? 0 : std::min(entry.drafts, sequence.drafted);
  span.count += span.drafts;
  // The sampler's penalties go by the drafts too.
  if (sequence.forced && span.drafts > 0) {
    sequence.drafts.assign(span.drafts, *sequence.forced);
    sequence.is_on_device = false;
  }
  return span;
}

void Session::write_rows(const std::map<int32_t, Tokens>& rows) {
  Tokens run;
  for (const auto& [sequence, row] : rows) {
    run.insert(run.end(), row.begin(), row.end());
    if (rows.contains(sequence + 1)) continue;
    const int64_t end = (sequence + 1L) * std::ssize(bytes_of(row));
    backend_.write(kSequences, end - std::ssize(bytes_of(run)), bytes_of(run));
    run.clear();
  }
}

// To the sampler, the end of a prompt then looks like the decoding of its last token.
void Session::send_sequences(std::span<const Span> spans) {
  std::map<int32_t, Tokens> rows;
  for (const Span& span : spans) {
    Sequence& sequence = sequences_[span.sequence];
    if (!span.is_answered || (!span.is_prefill && sequence.is_on_device)) continue;
    Tokens& row = rows[span.sequence] = Tokens(SequenceRow::width(config_));
    row[SequenceRow::kLength] = span.end() - span.drafts - 1;
    // A prompt may well end with an end token.
    row[SequenceRow::kTokens] = span.is_prefill ? -1 : sequence.text[span.start];
    std::copy_n(sequence.drafts.begin(), span.drafts, row.begin() + SequenceRow::kTokens + 1);
    sequence.is_on_device = config_.samples;
  }
  write_rows(rows);
}

// Decoding comes first, since a prompt may share a block that it fills.
std::vector<Pass> Session::passes_for(Step& step, int32_t least_rows) const {
  std::vector<Span> decoding;
  std::vector<Span> prompts;
  for (const Span& span : step.spans) {
    (span.is_prefill ? prompts : decoding).push_back(span);
    if (span.drafts > 0) step.width = std::max(step.width, sequences_[span.sequence].drafted + 1);
  }
  const Planner& planner = runner_.planner();
  std::vector<Pass> passes = planner.prefill(prompts, least_rows);
  if (!decoding.empty()) {
    const int32_t end = std::ranges::max(decoding, {}, &Span::start).start + step.width;
    passes.insert(passes.begin(), planner.decode(PlanKind::Decode, std::move(decoding), step.width, end, least_rows));
  }
  if (!config_.has_replicas) return passes;

  std::vector<int32_t> sizes;
  sizes.reserve(passes.size());
  for (const Pass& pass : passes)
    sizes.push_back(pass.key.rows * (pass.is_packed ? pass.key.width : config_.most_drafts + 1));
  std::vector<Pass> agreed;
  for (const int32_t size : hooks_.agree(sizes))
    agreed.push_back(
        planner.padded_to(size, agreed.size() < passes.size() ? std::optional(passes[agreed.size()]) : std::nullopt));
  return agreed;
}

void Session::run(Pass& pass, int32_t horizon) {
  const Input input = runner_.begin(pass, {.horizon = pass.key.kind == PlanKind::Prefill ? horizon : 0});
  const auto is_in_picture = [&](const Span& span) {
    return std::ranges::any_of(sequences_[span.sequence].pictures, [&](const Picture& picture) {
      return span.start >= picture.first && span.start < picture.end;
    });
  };
  if (pass.is_packed && is_in_picture(pass.spans[0])) {
    hooks_.run_picture(pass, input);
  } else {
    backend_.run(pass.key, input);
  }
  if (pass.snapshot) runner_.states()->save(pass.spans[0].sequence, *pass.snapshot);
}

void Session::forward(const Batch& batch) {
  if (config_.draft_method == DraftMethod::Lookup) look_up_drafts(batch);
  Step step{.number = ++steps_, .rows = std::max(batch.least_rows, static_cast<int32_t>(batch.entries.size()))};
  step.round.queued = Speculation::Clock::now();
  int32_t row = 0;
  int32_t horizon = 0;
  for (const Batch::Entry& entry : batch.entries) {
    row += step.spans.emplace_back(span_for(entry, row)).count;
    step.serials.push_back(sequences_[entry.sequence].serial);
    horizon = std::max(horizon, static_cast<int32_t>(sequences_[entry.sequence].text.size()));
  }
  if (row > config_.batch_tokens)
    fail("a batch has {} tokens, and the session has room for {}", row, config_.batch_tokens);

  send_sequences(step.spans);
  std::vector<Pass> passes = passes_for(step, batch.least_rows);
  if (!config_.is_paged() && passes.size() > 1) fail("a batch over a contiguous cache must fit one pass");
  for (Pass& pass : passes) run(pass, horizon);

  // Where the pass leaves the logits itself, they are in its order.
  const bool has_logits = config_.projected_rows == 0 && !passes.empty();
  if (has_logits) step.rows = passes[0].key.rows;
  std::ranges::copy_if(has_logits ? passes[0].spans : step.spans, std::back_inserter(step.answered),
                       &Span::is_answered);
  step.round.rows = step.answered.size();
  step.round.verified = step.width - 1;
  step.round.is_timed = std::ranges::none_of(step.spans, &Span::is_prefill);
  for (const Span& span : step.spans) {
    Sequence& sequence = sequences_[span.sequence];
    sequence.computed = span.end();
    sequence.unsure += span.drafts;
    sequence.is_new = false;
    std::erase_if(sequence.snapshots_due, [&](const auto& due) { return due.first <= span.end(); });
  }
  open_ = std::move(step);
}

std::vector<Choice> Session::choices_for(const Step& step, const Grammars& grammars) const {
  const bool is_padded = config_.projected_rows == 0;
  const size_t words = ceil_div(config_.vocabulary, 32);
  std::vector<Choice> choices;
  for (const Span& span : step.answered) {
    const auto masks = grammars.find(span.sequence);
    for (int32_t number = 0; number <= span.drafts; ++number) {
      Choice& choice =
          choices.emplace_back(Choice{span.sequence, number, span.row + span.count - span.drafts - 1 + number,
                                      sequences_[span.sequence].computed - span.drafts + number});
      if (masks != grammars.end() && masks->second.size() >= (number + 1) * words)
        choice.grammar = masks->second.subspan(number * words, words);
    }
    if (is_padded) choices.resize(round_up(std::ssize(choices), step.width), {config_.spare_sequence()});
  }
  if (is_padded) choices.resize(static_cast<size_t>(step.rows) * step.width, {config_.spare_sequence()});
  return choices;
}

// How many drafts a model is to make at the end of this step. An assistant is brought up to date for them.
int32_t Session::count_drafts(Step& step) {
  // There are no hidden states for logits that the caller has supplied.
  if (!drafter_ || step.answered.empty() || step.answered[0].count == 0) return 0;
  const auto may_use_drafts = [&](const Span& span) {
    const Sequence& sequence = sequences_[span.sequence];
    return sequence.computed - sequence.unsure + 2 < sequence.max_length;
  };
  int32_t count =
      std::ranges::any_of(step.answered, may_use_drafts) ? speculation_.policy(step.answered.size()).drafts() : 0;
  // Over a paged cache, each row's own room bounds its drafts.
  const int32_t end = std::ranges::max(step.answered, {}, &Span::start).end();
  if (!config_.is_paged() && end + step.width + count > config_.drafter_context) count = 0;
  step.is_followed = count > 0 || drafter_->is_head();
  const auto lags = [&](const Span& span) { return !sequences_[span.sequence].drafter_follows; };
  if (count > 0 && !drafter_->is_head() && std::ranges::any_of(step.answered, lags)) {
    catch_up();
    drafter_->catch_up(step.answered, step.rows);
  }
  return count;
}

void Session::draft(const Step& step) {
  if (drafter_->is_head()) drafter_->prefill(step.spans, step.rows);
  if (step.is_followed)
    drafter_->draft(step.answered, step.width, step.round.drafted, config_.is_paged() ? 0 : step.rows);
  for (const Span& span : step.answered) {
    sequences_[span.sequence].drafted = step.round.drafted;
    sequences_[span.sequence].drafter_follows = step.is_followed;
  }
}

int64_t Session::sample(const Grammars& grammars, const Review& review) {
  Step step = std::exchange(open_, {});
  const int64_t number = step.number;
  step.round.drafted = count_drafts(step);
  if (step.answered.empty()) {
    if (drafter_) draft(step);
    results_[number] = outcomes(step, {});
    return number;
  }

  // Meanwhile the device has this step's passes to work on.
  const auto needs_text = [&](const Span& span) {
    return needs_latest_tokens(config_, sequences_[span.sequence], sequences_[span.sequence].computed);
  };
  const bool has_text = std::ranges::any_of(step.answered, needs_text);
  if (has_text) catch_up();
  sampler_.choose(choices_for(step, grammars), has_text);
  sampler_.accept(step.answered, step.width, step.rows);
  if (review) review_now(step, review);
  backend_.resume();
  sampler_.tally(step.answered, step.width, step.rows);
  if (drafter_) draft(step);
  has_unread_drafts_ = review && step.round.drafted > 0;
  if (review) return number;
  start_read();
  queued_.push_back(std::move(step));
  return number;
}

bool Session::is_confident() {
  if (config_.most_drafts == 0 || queued_.empty()) return true;
  const Speculation::Round& round = queued_.back().round;
  return speculation_.policy(round.rows).is_confident(std::max(round.verified, round.drafted));
}

}  // namespace torchwick::generate
