#pragma once

#include <chrono>
#include <set>

#include "generate/batch.h"
#include "generate/draft_policy.h"

namespace torchwick::generate {

// Times a session's steps, and keeps a draft policy for each size of batch, since drafts pay less in a larger one.
class Speculation {
 public:
  using Clock = std::chrono::steady_clock;

  // What a step was, for the policy to learn from once it is done.
  struct Round {
    size_t rows = 0;
    int32_t verified = 0;
    int32_t drafted = 0;
    // One with prefill says nothing of what rounds cost.
    bool is_timed = false;
    Clock::time_point queued = {};
  };

  // `costs` are those of an earlier session with the same plans and a full batch.
  Speculation(const Config& config, const DraftPolicy::Costs& costs);

  DraftPolicy& policy(size_t rows);
  void learn(const Round& round, const Result& result);

 private:
  DraftPolicy::Options options_;
  std::map<int64_t, DraftPolicy> policies_;
  // The kinds of round that have run, which is slower the first time.
  std::set<std::pair<size_t, int32_t>> warm_;
  Clock::time_point last_result_;
};

}  // namespace torchwick::generate
