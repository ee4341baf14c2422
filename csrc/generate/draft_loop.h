#pragma once

#include <chrono>
#include <optional>
#include <set>
#include <utility>

#include "generate/decode_loop.h"
#include "generate/draft_policy.h"
#include "generate/lookup.h"

namespace torchwick::generate {

// Generates one row in rounds. A round checks some drafts in one step, and yields the right ones and one token more.
class DraftLoop {
 public:
  // The tokens go to `reply`. With a `prompt`, the drafts are looked up in it and in the reply.
  DraftLoop(DecodeLoop& reply, const DraftPolicy::Options& options, const std::optional<std::vector<int64_t>>& prompt);

  // How many drafts the next round should have, if it may yield up to `room` tokens.
  int drafts(int64_t room);

  // Runs rounds until another count of drafts is better, the reply ends, or it has grown by `room`. Returns that
  // growth.
  //
  // The last of `round` is the check, and any before it draft. The check's first argument gets a count and that many
  // tokens, and its second holds the drafts, all as i64. With no drafts, it is a step as DecodeLoop takes it. One more
  // round than was taken may run.
  int64_t run(std::span<const Work> round, int drafts, int64_t room, const DecodeLoop::Observer& observer);

  // How many tokens were taken of the latest round, and how many it had. The reply may end in the middle of one.
  std::pair<int64_t, int64_t> last_round() const { return last_round_; }
  DraftPolicy::Costs costs() const { return policy_.costs(); }

 private:
  using Clock = std::chrono::steady_clock;

  void follow_reply();
  runtime::PendingDownload submit(std::span<const Work> round, int drafts, runtime::Submit when);
  void learn(int drafts, std::span<const int64_t> tokens, std::optional<Clock::time_point> start);
  int64_t take(std::span<int64_t> tokens, const DecodeLoop::Observer& observer);

  DecodeLoop& reply_;
  DraftPolicy policy_;
  std::optional<Lookup> lookup_;
  // Of the reply's tokens, those that the lookup has seen.
  size_t followed_ = 0;
  // The counts of drafts whose plans have run, which is slower the first time.
  std::set<int> warm_;
  Clock::time_point last_result_ = Clock::now();
  std::pair<int64_t, int64_t> last_round_;
};

}  // namespace torchwick::generate
