#include "generate/generator.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "generate/buckets.h"

namespace torchwick::generate {
namespace {

// With fewer steps left, a smaller batch is not worth its plan.
constexpr int32_t kFewestStepsToShrink = 16;
// Only a step that ran ahead can yield nothing, unless the driver drops our work.
constexpr int kMostEmptySteps = 16;

void check_finite(const Outcome& outcome) {
  if (!outcome.has_failed) return;
  fail(
      "no token can be chosen for row {}: the model's logits are not finite, or none is allowed. "
      "If the model runs in float16, try bfloat16",
      outcome.sequence);
}

}  // namespace

Generator::Generator(Session& session, Backend& backend, Options options)
    : session_(session),
      backend_(backend),
      options_(std::move(options)),
      rows_(session.config().sequences),
      prompt_length_(session.sequence(0).prompt_length),
      max_length_(session.sequence(0).max_length),
      least_rows_(session.config().sequences) {}

// Returns the last one's step.
int64_t Generator::queue_chunks(int32_t end) {
  const Sequence& first = session_.sequence(0);
  session_.reserve(session_.slots_for_prefill(first.computed, static_cast<int32_t>(first.text.size())));
  while (true) {
    Batch batch;
    for (int32_t row = 0; row < std::ssize(rows_); ++row)
      batch.entries.push_back({row, next_chunk(session_.config(), end - first.computed)});
    session_.forward(batch);
    const int64_t step = session_.sample();
    if (first.computed == end) return step;
    session_.result(step);
    // Queued chunks could not be interrupted.
    backend_.synchronize();
  }
}

void Generator::prefill_to(int32_t end) {
  if (session_.sequence(0).computed < end) session_.result(queue_chunks(end));
}

void Generator::prefill() { queued_.push_back(queue_chunks(static_cast<int32_t>(session_.sequence(0).text.size()))); }

bool Generator::has_ended() const {
  const bool is_full = columns() >= std::max(max_length_ - prompt_length_, 1);
  return is_full || std::ranges::all_of(rows_, [](const Row& row) { return row.length.has_value(); });
}

// None if it has to wait for its queued steps. `computed` takes their drafts as right, so no limit can be passed.
std::optional<Batch::Entry> Generator::entry_for(int32_t number) {
  const Sequence& sequence = session_.sequence(number);
  const auto lies_ahead = [&](std::optional<int32_t> slot) {
    return slot && sequence.computed - sequence.unsure <= *slot;
  };
  const int32_t end =
      std::min(max_length_ - 1, lies_ahead(options_.restarts_after) ? *options_.restarts_after : kNoLimit);
  if (sequence.computed >= end) return std::nullopt;
  int32_t drafts = end - sequence.computed - 1;
  if (options_.rope_changes_at && lies_ahead(*options_.rope_changes_at - 1))
    drafts = std::clamp(*options_.rope_changes_at - sequence.computed - 1, 0, drafts);
  if (sequence.unsure > 0 && drafts < session_.config().most_drafts) return std::nullopt;
  // The pass before has read its last token.
  const Row& row = rows_[number];
  if (is_padded(row) && sequence.computed >= prompt_length_ + *row.length) session_.force(number, *options_.padding);
  return Batch::Entry{number, 1, drafts};
}

bool Generator::queue_step(const Observer& observer) {
  Batch batch;
  for (int32_t number = 0; number < std::ssize(rows_); ++number) {
    if (rows_[number].has_left) continue;
    const std::optional<Batch::Entry> entry = entry_for(number);
    if (!entry) return false;
    batch.entries.push_back(*entry);
  }
  if (batch.entries.empty()) return false;
  if (max_length_ - prompt_length_ - columns() >= kFewestStepsToShrink)
    least_rows_ = static_cast<int32_t>(batch.entries.size());
  batch.least_rows = least_rows_;
  session_.forward(batch);
  if (options_.reviews) {
    session_.result(session_.sample({}, [&](Result& result) { review(result, observer); }));
  } else {
    queued_.push_back(session_.sample());
  }
  return true;
}

void Generator::restart() {
  if (session_.sequence(0).computed != options_.restarts_after) fail("a reply can neither go on nor end");
  for (int32_t number = 0; number < std::ssize(rows_); ++number) {
    Tokens reply;
    for (size_t place = number; place < tokens_.size(); place += rows_.size()) reply.push_back(tokens_[place]);
    session_.put_tokens(number, prompt_length_, reply);
  }
  session_.rewind();
  prefill();
}

// Returns false unless all rows have their token of it.
bool Generator::emit_column(const Observer& observer) {
  const int32_t column = columns();
  const auto has_token = [&](const Row& row) { return is_padded(row) || std::ssize(row.reply) > column; };
  if (has_ended() || !std::ranges::all_of(rows_, has_token)) return false;
  for (Row& row : rows_) {
    tokens_.push_back(is_padded(row) ? *options_.padding : row.reply[column]);
    if (!row.length && std::ranges::count(options_.end_tokens, tokens_.back()) > 0) row.length = column + 1;
  }
  for (const size_t number : observer(std::span(tokens_).last(rows_.size())))
    rows_.at(number).length = rows_.at(number).length.value_or(column + 1);
  return true;
}

void Generator::let_rows_leave() {
  for (int32_t number = 0; number < std::ssize(rows_); ++number) {
    Row& row = rows_[number];
    // The other rows may not have come as far as its end token.
    const auto ahead = std::span(row.reply).subspan(std::min<size_t>(columns(), row.reply.size()));
    const bool has_end = options_.padding && std::ranges::find_first_of(ahead, options_.end_tokens) != ahead.end();
    if (row.has_left || !(is_padded(row) || has_end || prompt_length_ + std::ssize(row.reply) >= max_length_)) continue;
    row.has_left = true;
    session_.remove(number);
  }
}

void Generator::take(const Result& result, const Observer& observer) {
  for (const Outcome& outcome : result) {
    Row& row = rows_[outcome.sequence];
    if (row.has_left || is_padded(row)) continue;
    check_finite(outcome);
    row.reply.insert(row.reply.end(), outcome.tokens.begin(), outcome.tokens.end());
  }
  const int32_t before = columns();
  while (emit_column(observer)) {
  }
  gains_.push_back(columns() - before);
  if (!session_.config().is_lockstep && !has_ended()) let_rows_leave();
}

// A round is cut after the column in which a row ends, since that row must then read its last token, and then padding.
void Generator::review(Result& result, const Observer& observer) {
  size_t count = result[0].drafts + 1;
  for (const Outcome& outcome : result) {
    const Row& row = rows_[outcome.sequence];
    if (!is_padded(row)) check_finite(outcome);
    if (!is_padded(row) || *row.length == columns())
      count = std::min(count, is_padded(row) ? 1 : outcome.tokens.size());
  }
  const auto ended_rows = [&] {
    return std::ranges::count_if(rows_, [](const Row& row) { return row.length.has_value(); });
  };
  const int32_t before = columns();
  const auto had_ended = ended_rows();
  for (size_t column = 0; column < count && ended_rows() == had_ended; ++column) {
    for (const Outcome& outcome : result) {
      if (Row& row = rows_[outcome.sequence]; !is_padded(row)) row.reply.push_back(outcome.tokens[column]);
    }
    emit_column(observer);
  }
  gains_.push_back(columns() - before);
  for (Outcome& outcome : result) {
    outcome.tokens.clear();
    for (int32_t column = before; column < columns(); ++column)
      outcome.tokens.push_back(tokens_[column * rows_.size() + outcome.sequence]);
  }
}

void Generator::run(const Observer& observer) {
  int empty_steps = 0;
  while (!has_ended()) {
    const bool may_run_ahead = queued_.size() == 1 && !options_.reviews && session_.is_confident();
    if ((queued_.empty() || may_run_ahead) && queue_step(observer)) continue;
    if (queued_.empty()) {
      restart();
      continue;
    }
    const Result result = session_.result(queued_.front());
    queued_.pop_front();
    take(result, observer);
    empty_steps = gains_.back() > 0 ? 0 : empty_steps + 1;
    if (empty_steps > kMostEmptySteps) fail("the GPU runs steps but returns no token; run `torchwick check`");
  }
}

}  // namespace torchwick::generate
