#pragma once

#include <deque>

#include "generate/drafter.h"
#include "generate/speculation.h"

namespace torchwick::generate {

// Runs one model over sequences of different lengths, a step at a time. A scheduler says what each step does.
//
// A step is `forward` and then `sample`. Both only queue work, and tokens stay on the device, so the next step may
// begin before this one's `result` is asked for.
class Session {
 public:
  // What only the caller can do.
  struct Hooks {
    Capacity::Grow grow = {};
    Sampler::Hook see_scores = {};
    // Runs a pass over a picture's tokens, which no plan can hold.
    std::function<void(const Pass& pass, std::span<const std::byte> input)> run_picture = {};
    // Gives each pass's count of tokens, and gets the largest among the replicas.
    std::function<std::vector<int32_t>(std::vector<int32_t>)> agree = {};
  };

  // A grammar's masks for one sequence: a row of bits for each choice, one after the other.
  using Grammars = std::map<int32_t, std::span<const uint32_t>>;
  // May shorten or replace a step's tokens, before they change any recurrent state.
  using Review = std::function<void(Result&)>;

  Session(Config config, Backend& backend, Hooks hooks, const DraftPolicy::Costs& costs = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  const Config& config() const { return config_; }
  const Sequence& sequence(int32_t number) const { return sequences_.at(number); }

  // Returns its number, which is the lowest that is free.
  int32_t add(Request request);
  // Tokens that are still on their way to it are dropped.
  void remove(int32_t sequence);
  void add_blocks(int32_t sequence, int32_t table, std::span<const int32_t> blocks);
  // For tokens that were chosen elsewhere, as by a pipeline's last stage.
  void put_tokens(int32_t sequence, int32_t slot, std::span<const Token> tokens);
  void use_adapter(int32_t sequence, int32_t place) { sequences_.at(sequence).adapter = place; }
  void force(int32_t sequence, Token token) { sequences_.at(sequence).forced = token; }
  void restore_snapshot(int32_t sequence, int32_t snapshot);
  // Once it has so many slots.
  void save_snapshot(int32_t sequence, int32_t slots, int32_t snapshot);
  // Empties the state, so that all texts are prefilled again.
  void rewind();

  // For a contiguous cache.
  int32_t capacity() const { return capacity_.slots(); }
  void reserve(int32_t slots) { capacity_.reserve(slots); }
  int32_t slots_for_prefill(int32_t start, int32_t end) const;
  // Makes the plans that decode all sequences up to this slot.
  void prepare(int32_t end, bool with_drafts);
  // For a paged cache, or one sequence and few buckets: makes all usual plans, so that no request waits for one.
  void warm_up();

  // An entry of no tokens stands for one whose logits the caller has supplied.
  void forward(const Batch& batch);
  // Those of the batch that `forward` has just taken.
  const std::vector<Span>& spans() const { return open_.spans; }
  // Returns the step's number.
  int64_t sample(const Grammars& grammars = {}, const Review& review = {});
  void wait_for(int64_t step);
  // Waits for that step. Each result can be taken once.
  Result result(int64_t step);

  // Those that its next pass may verify, or its queued one does. It waits for them.
  Tokens drafts(int32_t sequence);
  // Whether another step is worth queueing before the last one's result is known.
  bool is_confident();
  DraftPolicy::Costs draft_costs() { return speculation_.policy(config_.sequences).costs(); }

 private:
  struct Step {
    int64_t number = 0;
    // In the batch's order, with the serials of their sequences.
    std::vector<Span> spans = {};
    std::vector<uint64_t> serials = {};
    // In the order of their logits.
    std::vector<Span> answered = {};
    int32_t width = 1;
    // Of a contiguous cache's one pass.
    int32_t rows = 0;
    bool is_followed = false;
    Speculation::Round round = {};
  };

  void look_up_drafts(const Batch& batch);
  Span span_for(const Batch::Entry& entry, int32_t row);
  std::vector<Pass> passes_for(Step& step, int32_t least_rows) const;
  void run(Pass& pass, int32_t horizon);

  // Sets these sequences' rows of `kSequences`.
  void write_rows(const std::map<int32_t, Tokens>& rows);
  void send_sequences(std::span<const Span> spans);
  std::vector<Choice> choices_for(const Step& step, const Grammars& grammars) const;
  int32_t count_drafts(Step& step);
  void draft(const Step& step);

  // Waits for all queued steps, so that the host has every token and draft.
  void catch_up();
  void start_read();
  Tokens finish_read();
  Result outcomes(const Step& step, std::span<const Token> rows) const;
  void take_drafts(Sequence& sequence, std::span<const Token> rows) const;
  void finish(const Step& step, Result result);
  void finish_oldest();
  void review_now(const Step& step, const Review& review);

  Config config_;
  Backend& backend_;
  Hooks hooks_;
  std::vector<Sequence> sequences_;
  Capacity capacity_;
  ModelRunner runner_;
  Sampler sampler_;
  std::optional<Drafter> drafter_;
  Speculation speculation_;

  uint64_t serials_ = 0;
  int64_t steps_ = 0;
  // Between `forward` and `sample`.
  Step open_;
  std::deque<Step> queued_;
  std::map<int64_t, Result> results_;
  // A review reads a step's tokens before its drafts are made.
  bool has_unread_drafts_ = false;
};

}  // namespace torchwick::generate
