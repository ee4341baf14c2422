#pragma once

#include "generate/session.h"

namespace torchwick::generate {

// The scheduler for one call of `generate()`: prompts of one length, padded on the left, over a contiguous cache.
//
// It queues each step before it reads the last one's tokens, so one step may run past the end. A row that has ended
// leaves the batch, unless the session is in lockstep. There it reads padding, as it does in transformers.
class Generator {
 public:
  struct Options {
    Tokens end_tokens = {};
    // What rows yield once they have ended. Without it they go on, until all have.
    std::optional<Token> padding = {};
    // Each step's tokens are read before it changes any recurrent state, and are cut to one count for all rows.
    bool reviews = false;
    // No round goes past this slot from before it, since RoPE changes there.
    std::optional<int32_t> rope_changes_at = {};
    // A text that outgrows so many slots is prefilled again.
    std::optional<int32_t> restarts_after = {};
  };

  // Sees a token for each row, and returns the rows that end with them. An exception stops the reply.
  using Observer = std::function<std::vector<size_t>(std::span<const Token>)>;

  // All the session's sequences must have been added, with one `max_length`.
  Generator(Session& session, Backend& backend, Options options);

  // Has the cache hold this many slots of the prompts, which is not all.
  void prefill_to(int32_t end);
  // Queues what the cache lacks of the prompts, and the choice of the first tokens.
  void prefill();
  void run(const Observer& observer);

  // A token for each row, step by step.
  const Tokens& tokens() const { return tokens_; }
  // In lockstep: how many tokens each step gave each row.
  const std::vector<int32_t>& gains() const { return gains_; }

 private:
  struct Row {
    // Its own tokens, which may be ahead of the other rows'.
    Tokens reply = {};
    // The count of tokens with which it ended.
    std::optional<int32_t> length = {};
    bool has_left = false;
  };

  int32_t columns() const { return static_cast<int32_t>(tokens_.size() / rows_.size()); }
  bool has_ended() const;
  bool is_padded(const Row& row) const { return row.length && options_.padding; }
  int64_t queue_chunks(int32_t end);
  std::optional<Batch::Entry> entry_for(int32_t number);
  bool queue_step(const Observer& observer);
  void restart();

  bool emit_column(const Observer& observer);
  void let_rows_leave();
  void take(const Result& result, const Observer& observer);
  void review(Result& result, const Observer& observer);

  Session& session_;
  Backend& backend_;
  Options options_;
  std::vector<Row> rows_;
  int32_t prompt_length_;
  int32_t max_length_;
  int32_t least_rows_;
  std::deque<int64_t> queued_;
  Tokens tokens_;
  std::vector<int32_t> gains_;
};

}  // namespace torchwick::generate
