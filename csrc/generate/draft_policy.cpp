#include "generate/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "generate/buckets.h"

namespace torchwick::generate {
namespace {

constexpr size_t kTimesKept = 5;
// Plain steps that come first, to have a time to compare with.
constexpr size_t kTimedSteps = 3;
constexpr double kWeightOfOlderGuesses = 0.96;
// The share of the time that trials may take.
constexpr double kAllowance = 0.02;
// In steps. A stall, such as a shader's compilation, must not end the trials for good, nor old gains pay for many.
constexpr double kMostDebt = 10;
constexpr double kMostSavings = 2;
// What a further draft is hoped to add to a round that has not been timed.
constexpr double kHopedCostOfADraft = 0.05;

}  // namespace

DraftPolicy::DraftPolicy(const Options& options) : options_(options) {
  options_.most_drafts = std::clamp(options.most_drafts, 0, kMostDrafts);
  for (const int count : draft_counts(options_.most_drafts)) times_.try_emplace(count);
}

double DraftPolicy::expected_tokens(int drafts) const {
  const double chance = (right_guesses_ + 0.25) / (guesses_ + 0.5);
  return (1 - std::pow(chance, drafts + 1)) / (1 - chance);
}

// The median, since the host's other work makes a few times far too long, and the next ones too short.
std::optional<double> DraftPolicy::seconds_for(int drafts) const {
  std::vector<double> times(times_.at(drafts).begin(), times_.at(drafts).end());
  if (times.empty()) return std::nullopt;
  std::ranges::sort(times);
  return times[(times.size() - 1) / 2];
}

std::optional<double> DraftPolicy::cost_of(int drafts) const {
  const std::optional<double> round = seconds_for(drafts);
  const std::optional<double> step = seconds_for(0);
  if (round && step) return *round / *step;
  const auto earlier = options_.earlier_costs.find(drafts);
  return earlier == options_.earlier_costs.end() ? std::nullopt : std::optional(earlier->second);
}

DraftPolicy::Costs DraftPolicy::costs() const {
  Costs costs;
  for (const auto& [drafts, times] : times_) {
    if (const std::optional<double> cost = cost_of(drafts)) costs[drafts] = *cost;
  }
  return costs;
}

int DraftPolicy::drafts() const {
  if (!options_.adapts) return options_.most_drafts;
  if (times_.at(0).size() < kTimedSteps) return 0;

  int best = 0;
  double best_speedup = 0;
  double cost = 1;
  int fewer = 0;
  for (const auto& [drafts, times] : times_) {
    if (drafts == 0) continue;
    const std::optional<double> known = cost_of(drafts);
    cost = known.value_or(cost * (1 + kHopedCostOfADraft * (drafts - std::exchange(fewer, drafts))));
    if (const double speedup = expected_tokens(drafts) / cost; speedup > best_speedup) {
      best = drafts;
      best_speedup = speedup;
    }
    if (known || options_.drafts_are_free) continue;
    // A model's drafts may cost far more than was hoped, so their number grows by one size at a time. It does so at
    // once when half of that size were right, since on some GPUs only many rows pay.
    if (last_accepted_ >= std::max(drafts / 2, 1)) return drafts;
    break;
  }
  return best_speedup > 1 || saved_steps_ >= 0 ? best : 0;
}

bool DraftPolicy::is_confident(int drafts) const { return drafts == 0 || !options_.adapts || saved_steps_ > 0; }

void DraftPolicy::note_guess(bool was_right) {
  right_guesses_ = kWeightOfOlderGuesses * right_guesses_ + (was_right ? 1 : 0);
  guesses_ = kWeightOfOlderGuesses * guesses_ + 1;
}

void DraftPolicy::note_round(int drafts, double accepted, double seconds) {
  last_accepted_ = accepted;
  if (drafts == 0) {
    saved_steps_ = std::min(saved_steps_ + kAllowance, std::max(saved_steps_, 0.0));
  } else if (const std::optional<double> step = seconds_for(0)) {
    saved_steps_ = std::clamp(saved_steps_ + accepted + 1 - seconds / *step, -kMostDebt, kMostSavings);
  }
}

void DraftPolicy::note_usual_time(int drafts, double seconds) {
  std::deque<double>& times = times_.at(drafts);
  times.push_back(seconds);
  if (times.size() > kTimesKept) times.pop_front();
}

}  // namespace torchwick::generate
