// Reads a session's steps back.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "generate/session.h"

namespace torchwick::generate {
namespace {

std::span<const Token> row_of(const Config& config, std::span<const Token> rows, int64_t sequence) {
  return rows.subspan(sequence * SequenceRow::width(config), SequenceRow::width(config));
}

}  // namespace

void Session::start_read() {
  backend_.start_read(kSequences, int64_t{sizeof(Token)} * config_.sequences * SequenceRow::width(config_));
}

Tokens Session::finish_read() {
  Tokens rows(static_cast<size_t>(config_.sequences) * SequenceRow::width(config_));
  backend_.finish_read(std::as_writable_bytes(std::span(rows)));
  return rows;
}

Result Session::outcomes(const Step& step, std::span<const Token> rows) const {
  Result result;
  for (const Span& span : step.spans) {
    Outcome& outcome = result.emplace_back(Outcome{.sequence = span.sequence, .drafts = span.drafts});
    if (!span.is_answered) continue;
    const std::span<const Token> row = row_of(config_, rows, span.sequence);
    const std::span<const Token> chosen = row.subspan(SequenceRow::chosen(config_), row[SequenceRow::kAccepted]);
    outcome.has_failed = std::ranges::count(chosen, -1) > 0;
    // The device goes on from token 0, until the caller has removed the sequence.
    for (const Token token : chosen) outcome.tokens.push_back(std::max(token, 0));
  }
  return result;
}

void Session::take_drafts(Sequence& sequence, std::span<const Token> rows) const {
  const std::span<const Token> row = row_of(config_, rows, &sequence - sequences_.data());
  sequence.drafts.clear();
  for (const Token token : row.subspan(SequenceRow::kTokens + 1, config_.most_drafts))
    sequence.drafts.push_back(std::max(token, 0));
}

void Session::finish(const Step& step, Result result) {
  if (config_.most_drafts > 0) speculation_.learn(step.round, result);
  for (size_t i = 0; i < result.size(); ++i) {
    Sequence& sequence = sequences_[result[i].sequence];
    if (!step.spans[i].is_answered || sequence.serial != step.serials[i]) continue;
    const Tokens& tokens = result[i].tokens;
    sequence.unsure -= result[i].drafts;
    sequence.computed -= result[i].drafts + 1 - static_cast<int32_t>(tokens.size());
    sequence.text.insert(sequence.text.end(), tokens.begin(), tokens.end());
    if (step.is_followed) sequence.drafter_computed = static_cast<int32_t>(sequence.text.size()) - 1 + drafter_->lead();
    if (!sequence.lookup || tokens.empty()) continue;
    // A plain step shows for nothing whether a draft would have been right.
    if (step.width == 1 && sequence.lookup->has_match())
      speculation_.policy(step.round.rows).note_guess(sequence.lookup->drafts(1)[0] == tokens[0]);
    for (const Token token : tokens) sequence.lookup->append(token);
  }
  results_[step.number] = std::move(result);
}

void Session::finish_oldest() {
  const Step step = std::move(queued_.front());
  queued_.pop_front();
  const Tokens rows = finish_read();
  for (const Span& span : drafter_ ? std::span(step.answered) : std::span<const Span>())
    take_drafts(sequences_[span.sequence], rows);
  finish(step, outcomes(step, rows));
}

void Session::catch_up() {
  while (!queued_.empty()) finish_oldest();
  if (!std::exchange(has_unread_drafts_, false)) return;
  start_read();
  const Tokens rows = finish_read();
  for (Sequence& sequence : sequences_) take_drafts(sequence, rows);
}

void Session::wait_for(int64_t step) {
  while (!queued_.empty() && queued_.front().number <= step) finish_oldest();
}

Result Session::result(int64_t step) {
  wait_for(step);
  auto found = results_.extract(step);
  if (found.empty()) fail("step {} has no result, or it has been taken", step);
  return std::move(found.mapped());
}

void Session::review_now(const Step& step, const Review& review) {
  while (!queued_.empty()) finish_oldest();
  start_read();
  const Result chosen = outcomes(step, finish_read());
  Result result = chosen;
  review(result);
  finish(step, result);

  std::map<int32_t, Tokens> rows;
  for (size_t i = 0; i < result.size(); ++i) {
    const Tokens& tokens = result[i].tokens;
    if (tokens == chosen[i].tokens) continue;
    Tokens& row = rows[result[i].sequence] = Tokens(SequenceRow::width(config_));
    row[SequenceRow::kLength] = sequences_[result[i].sequence].computed;
    row[SequenceRow::kAccepted] = static_cast<int32_t>(tokens.size());
    row[SequenceRow::kTokens] = tokens.back();
    std::ranges::copy(tokens, row.begin() + SequenceRow::chosen(config_));
  }
  write_rows(rows);
}

Tokens Session::drafts(int32_t number) {
  catch_up();
  const Sequence& sequence = sequences_.at(number);
  if (sequence.lookup) return sequence.lookup->has_match() ? sequence.lookup->drafts(config_.most_drafts) : Tokens();
  return {sequence.drafts.begin(), sequence.drafts.begin() + sequence.drafted};
}

}  // namespace torchwick::generate
