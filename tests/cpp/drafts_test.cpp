#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "generate/draft_policy.h"
#include "generate/lookup.h"

namespace torchwick::generate {
namespace {

TEST(Lookup, TheLongestMatchWinsAndThenTheLatest) {
  Lookup lookup(Tokens{1, 2, 3, 7, 9, 2, 3, 8, 3, 5, 1}, 1, 32);
  lookup.append(2);
  lookup.append(3);
  EXPECT_EQ(lookup.drafts(2), (Tokens{7, 9}));
  lookup.append(6);
  EXPECT_FALSE(lookup.has_match());
  lookup.append(2);
  EXPECT_EQ(lookup.drafts(2), (Tokens{3, 6}));
}

TEST(Lookup, DraftsRepeatPastTheEnd) {
  EXPECT_EQ(Lookup(Tokens{4, 5, 4}, 1, 32).drafts(5), (Tokens{5, 4, 5, 4, 5}));
  EXPECT_FALSE(Lookup(Tokens{}, 1, 32).has_match());
}

TEST(Lookup, MatchesKeepToTheirLengths) {
  const Tokens text = {1, 2, 3, 7, 2, 3, 8, 3, 9, 1, 2, 3};
  EXPECT_EQ(Lookup(text, 1, 1).drafts(1), Tokens{9});
  EXPECT_EQ(Lookup(text, 1, 2).drafts(1), Tokens{8});
  EXPECT_EQ(Lookup(text, 3, 5).drafts(1), Tokens{7});
  EXPECT_FALSE(Lookup(text, 4, 5).has_match());
}

// A made-up GPU and text. Times are in plain steps.
struct World {
  std::function<double(int)> cost_of_round;
  std::function<double(int64_t)> chance_at;
  // What a model needs before its first round after plain steps.
  double catching_up = 0;

  double speedup(int64_t length, const DraftPolicy::Options& options) const {
    std::mt19937 random(1);
    DraftPolicy policy(options);
    double time = 0;
    int before = -1;
    for (int64_t done = 0; done < length;) {
      const int drafts = policy.drafts();
      const auto is_right = [&] { return std::bernoulli_distribution(chance_at(done))(random); };
      int accepted = 0;
      while (accepted < drafts && is_right()) ++accepted;
      const double round = drafts == 0 ? 1 : cost_of_round(drafts);
      const double seconds = round + (drafts > 0 && before == 0 ? catching_up : 0);
      if (drafts == before || options.drafts_are_free) policy.note_usual_time(drafts, round);
      for (int draft = 0; draft < std::min(drafts, accepted + 1); ++draft) policy.note_guess(draft < accepted);
      policy.note_round(drafts, accepted, seconds);
      if (drafts == 0 && options.drafts_are_free) policy.note_guess(is_right());
      time += seconds;
      done += accepted + 1;
      before = drafts;
    }
    return static_cast<double>(length) / time;
  }
};

double cheap_rows(int drafts) { return 1.1 + 0.2 * drafts; }
double dear_rows(int drafts) { return 3.4 + 0.1 * drafts; }
double dear_drafter(int drafts) { return 1.2 + 0.9 * drafts; }

TEST(DraftPolicy, TextThatAcceptsNothingLosesUnderFivePercent) {
  for (const auto cost : {cheap_rows, dear_rows, dear_drafter}) {
    for (const bool is_free : {false, true}) {
      const World world{cost, [](int64_t) { return 0.0; }, is_free ? 0.0 : 2.0};
      for (const int64_t length : {256, 1000, 5000}) {
        EXPECT_GT(world.speedup(length, {.most_drafts = 15, .drafts_are_free = is_free}), 0.95) << length;
      }
    }
  }
}

TEST(DraftPolicy, ItComesNearTheBestFixedCount) {
  for (const auto cost : {cheap_rows, dear_rows, dear_drafter}) {
    for (const double chance : {0.3, 0.6, 0.8, 0.97}) {
      const World world{cost, [&](int64_t) { return chance; }, 0.5};
      double best = 1;
      for (const int drafts : {1, 3, 7, 15})
        best = std::max(best, world.speedup(4000, {.most_drafts = drafts, .adapts = false}));
      EXPECT_GT(world.speedup(4000, {.most_drafts = 15}), std::max(0.85 * best, 0.95)) << chance << " " << cost(1);
    }
  }
}

TEST(DraftPolicy, ItDraftsAgainWhenTheTextTurnsPredictable) {
  const World world{cheap_rows, [](int64_t at) { return at < 500 ? 0.0 : 0.97; }, 1};
  EXPECT_GT(world.speedup(2000, {.most_drafts = 15}), 1.7);
  EXPECT_GT(world.speedup(2000, {.most_drafts = 15, .drafts_are_free = true}), 1.9);
}

TEST(DraftPolicy, KnownCostsSpareTheTrials) {
  const World world{dear_rows, [](int64_t) { return 0.3; }};
  const DraftPolicy::Costs known = {{1, dear_rows(1)}, {3, dear_rows(3)}, {7, dear_rows(7)}};
  EXPECT_GT(world.speedup(64, {.most_drafts = 7, .earlier_costs = known}), world.speedup(64, {.most_drafts = 7}));
}

}  // namespace
}  // namespace torchwick::generate
