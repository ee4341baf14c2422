#include "generate/draft_loop.h"

#include <deque>
#include <utility>

#include "runtime/counters.h"

namespace torchwick::generate {
namespace {

// A round's result starts with its count of tokens. A plain step's is only the token.
size_t result_length(int drafts) { return drafts == 0 ? 1 : drafts + 2; }

}  // namespace

DraftLoop::DraftLoop(DecodeLoop& reply, const DraftPolicy::Options& options,
                     const std::optional<std::vector<int64_t>>& prompt)
    : reply_(reply), policy_(options) {
  if (prompt) lookup_.emplace(*prompt);
}

void DraftLoop::follow_reply() {
  while (lookup_ && followed_ < reply_.tokens().size()) lookup_->append(reply_.tokens()[followed_++]);
}

int DraftLoop::drafts(int64_t room) {
  follow_reply();
  return lookup_ && !lookup_->has_match() ? 0 : policy_.drafts(room);
}

runtime::PendingDownload DraftLoop::submit(std::span<const Work> round, int drafts, runtime::Submit when) {
  const Work& check = round.back();
  if (lookup_ && drafts > 0) {
    const std::vector<int64_t> tokens = lookup_->drafts(drafts);
    check.runtime.upload(*check.arguments.at(1), 0, std::as_bytes(std::span(tokens)));
  }
  for (const Work& work : round) work.run(when);
  return check.runtime.start_download(*check.arguments.at(0), result_length(drafts) * sizeof(int64_t));
}

// A run's first round has a `start`. A drafter that is a model may have been catching up since before that.
void DraftLoop::learn(int drafts, std::span<const int64_t> tokens, std::optional<Clock::time_point> start) {
  const Clock::time_point now = Clock::now();
  const auto seconds_since = [&](Clock::time_point then) { return std::chrono::duration<double>(now - then).count(); };
  const int accepted = static_cast<int>(tokens.size()) - 1;
  const bool was_warm = !warm_.insert(drafts).second;
  if (!start || (lookup_ && was_warm)) policy_.note_usual_time(drafts, seconds_since(start.value_or(last_result_)));
  policy_.note_round(drafts, accepted, seconds_since(last_result_));
  last_result_ = now;
  if (drafts == 0 && lookup_ && lookup_->has_match()) policy_.note_guess(lookup_->drafts(1)[0] == tokens[0]);
  runtime::counters().drafts_checked += drafts;
  runtime::counters().drafts_accepted += accepted;
}

int64_t DraftLoop::take(std::span<int64_t> tokens, const DecodeLoop::Observer& observer) {
  int64_t taken = 0;
  while (taken < std::ssize(tokens) && !reply_.has_ended()) reply_.accept(tokens.subspan(taken++, 1), observer);
  last_round_ = {taken, std::ssize(tokens)};
  return taken;
}

int64_t DraftLoop::run(std::span<const Work> round, int drafts, int64_t room, const DecodeLoop::Observer& observer) {
  // A lookup needs the latest tokens, so its rounds cannot start early.
  const bool may_run_ahead = reply_.runs_ahead() && (drafts == 0 || !lookup_);
  const auto is_wanted = [&](int64_t left) { return left > drafts && this->drafts(left) == drafts; };
  std::vector<int64_t> result(result_length(drafts));
  std::optional<Clock::time_point> start = Clock::now();
  std::deque<runtime::PendingDownload> pending;
  pending.push_back(submit(round, drafts, runtime::Submit::Early));
  int64_t growth = 0;
  while (!pending.empty()) {
    if (may_run_ahead && policy_.is_confident(drafts) && is_wanted(room - growth - drafts - 1)) {
      pending.push_back(submit(round, drafts, runtime::Submit::Later));
    }
    round.back().runtime.finish_download(std::move(pending.front()), std::as_writable_bytes(std::span(result)));
    pending.pop_front();

    const std::span<int64_t> tokens = drafts == 0 ? std::span(result) : std::span(result).subspan(1, result[0]);
    learn(drafts, tokens, std::exchange(start, std::nullopt));
    growth += take(tokens, observer);
    follow_reply();
    if (reply_.has_ended()) break;
    if (pending.empty() && is_wanted(room - growth)) pending.push_back(submit(round, drafts, runtime::Submit::Early));
  }
  return growth;
}

}  // namespace torchwick::generate
