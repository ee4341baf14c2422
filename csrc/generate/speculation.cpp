#include "generate/speculation.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "runtime/counters.h"

namespace torchwick::generate {

Speculation::Speculation(const Config& config, const DraftPolicy::Costs& costs)
    : options_{.most_drafts = config.most_drafts,
               .drafts_are_free = config.draft_method == DraftMethod::Lookup,
               .adapts = config.adapts_drafts} {
  DraftPolicy::Options informed = options_;
  informed.earlier_costs = costs;
  policies_.try_emplace(next_power_of_two(config.sequences), informed);
}

DraftPolicy& Speculation::policy(size_t rows) {
  return policies_.try_emplace(next_power_of_two(static_cast<int64_t>(rows)), options_).first->second;
}

void Speculation::learn(const Round& round, const Result& result) {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> time = now - std::max(round.queued, std::exchange(last_result_, now));
  DraftPolicy& own = policy(round.rows);
  int64_t accepted = 0;
  for (const Outcome& outcome : result) {
    if (outcome.tokens.empty() || round.verified == 0) continue;
    const int64_t right = std::ssize(outcome.tokens) - 1;
    // Drafts after a wrong one say nothing. A row that had none takes a round's time all the same.
    for (int64_t draft = 0; draft < std::min<int64_t>(std::max(outcome.drafts, 1), right + 1); ++draft)
      own.note_guess(draft < right);
    accepted += right;
    runtime::counters().drafts_checked += outcome.drafts;
  }
  runtime::counters().drafts_accepted += accepted;
  if (!round.is_timed) return;
  // A step makes the drafts of the next, so its time is a whole round's only while their count stays the same.
  const bool is_steady = options_.drafts_are_free || round.verified == round.drafted;
  if (is_steady && !warm_.emplace(round.rows, round.verified).second) own.note_usual_time(round.verified, time.count());
  own.note_round(std::max(round.verified, round.drafted),
                 static_cast<double>(accepted) / static_cast<double>(round.rows), time.count());
}

}  // namespace torchwick::generate
