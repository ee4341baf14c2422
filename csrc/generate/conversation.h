#pragma once

#include "generate/generator.h"

namespace torchwick::generate {

// One text whose state lasts from turn to turn, so that a chat prefills each message once.
//
// A template may rewrite the last reply, for instance to drop its thinking, and the state must then go back. A KV cache
// is cut. A recurrent state or a window goes back to a snapshot.
class Conversation {
 public:
  // One for this turn, and one for the turn before, in case this one is given up.
  static constexpr int32_t kSnapshots = 2;

  // An exception stops the reply.
  using Observer = std::function<void(Token)>;

  // For one sequence, over a contiguous cache. `grow` empties that when it is given no slots.
  Conversation(Config config, Backend& backend, Capacity::Grow grow, Generator::Options options);
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;

  // Makes the state that of the prompt's first tokens: as many as it can, and at `most` so many. Returns their count.
  int32_t go_back(std::span<const Token> prompt, int32_t most = kNoLimit);
  // For a pass that no plan can hold, as over a picture: `write` makes the state that of these tokens.
  void fill(Tokens tokens, const std::function<void()>& write);
  // The next prompt is expected to start with the first `lasting` tokens of this one.
  // After any exception, the conversation can go on.
  void reply(Request request, int32_t lasting, const Observer& observer);
  // Also frees the cache.
  void clear();

  // All that replies can need at the cache's present size, each with the bytes of its input.
  std::vector<std::pair<PlanKey, size_t>> usual_plans() const;

 private:
  struct Snapshot {
    int32_t length;
    int32_t number;
  };

  int32_t length() const { return static_cast<int32_t>(tokens_.size()); }
  bool has_long_rope(size_t length) const;
  void cut(int32_t length);
  void grow(int32_t slots);
  void take_snapshot(int32_t length);
  void generate(Request request, int32_t lasting, Tokens& reply, const Observer& observer);

  Config config_;
  Backend& backend_;
  Capacity::Grow grow_;
  Generator::Options options_;
  StateRows rows_;
  int32_t capacity_ = 0;

  // Those that the KV cache holds.
  Tokens tokens_;
  // Whether the rest of the state is theirs too. If not, it has gone on by an unknown count.
  bool is_exact_ = false;
  bool had_long_rope_ = false;
  // The shortest comes first.
  std::vector<Snapshot> snapshots_;
  int32_t drafter_start_ = 0;
  int32_t drafter_computed_ = 0;
  DraftPolicy::Costs draft_costs_;
};

}  // namespace torchwick::generate
