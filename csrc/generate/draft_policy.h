#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

namespace torchwick::generate {

// Chooses how many tokens a round drafts, from how often drafts are right and from what rounds cost on this GPU.
//
// Where drafts do not pay, it takes plain steps. Trying again has a cost, so the policy keeps an account in steps: each
// plain step saves a little, and a trial waits until the last is paid off.
class DraftPolicy {
 public:
  // One mat-vec takes the rows of a round.
  static constexpr int kMostDrafts = 15;

  // By its count of drafts, a round's time in plain steps.
  using Costs = std::map<int, double>;

  struct Options {
    int most_drafts = 0;
    bool drafts_are_free = false;
    // If not, every round drafts the most.
    bool adapts = true;
    Costs earlier_costs = {};
  };

  explicit DraftPolicy(const Options& options);

  // For the next round. 0 asks for a plain step.
  int drafts() const;
  // Whether one more round of these drafts is worth starting before this one's result is known.
  bool is_confident(int drafts) const;

  void note_guess(bool was_right);
  // A plain step is a round of no drafts. `accepted` is the mean of its rows, and `seconds` include switching plans.
  void note_round(int drafts, double accepted, double seconds);
  // A round's steady-state time, without the cost of switching plans.
  void note_usual_time(int drafts, double seconds);
  // For the next reply of the same model and drafter.
  Costs costs() const;

 private:
  double expected_tokens(int drafts) const;
  std::optional<double> seconds_for(int drafts) const;
  std::optional<double> cost_of(int drafts) const;

  Options options_;
  // The latest times for each count of drafts that has a plan.
  std::map<int, std::deque<double>> times_;
  double last_accepted_ = 0;
  // Older guesses weigh less.
  double right_guesses_ = 0;
  double guesses_ = 0;
  double saved_steps_ = 0;
};

}  // namespace torchwick::generate
