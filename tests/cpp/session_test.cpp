// Seeded sweeps of sessions over a toy model, whose right replies can be worked out exactly.

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

#include "base/arithmetic.h"
#include "base/error.h"
#include "generate/background_step.h"
#include "generate/buckets.h"
#include "generate/conversation.h"
#include "runtime/counters.h"
#include "toy_model.h"

namespace torchwick::generate {
namespace {

constexpr int32_t kVocabulary = 11;
constexpr Token kPadding = 0;
constexpr std::array kMethods = {DraftMethod::None, DraftMethod::Lookup, DraftMethod::Head, DraftMethod::Assistant};

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}

  // Both included. The standard's distributions differ between libraries.
  int32_t between(int32_t least, int32_t most) { return least + static_cast<int32_t>(random_() % (most - least + 1)); }
  bool flip() { return between(0, 1) == 1; }

  Tokens tokens(int32_t count) {
    Tokens made;
    while (std::ssize(made) < count) made.push_back(between(0, kVocabulary - 1));
    return made;
  }

  // Bans of single tokens in a range of slots, and of pairs.
  Sampling sampling(int32_t length) {
    Sampling made;
    if (flip()) made.biases.push_back({between(1, 5), -1e9, {}, length + between(0, 5), length + between(5, 20)});
    if (between(0, 3) == 0) made.biases.push_back({between(1, 5), -1e9, tokens(1)});
    return made;
  }

 private:
  std::mt19937 random_;
};

// The token that a bias raises, or else the toy's best that is not banned.
Token next_token(const Config& config, const Request& request, const Tokens& text) {
  const auto is_banned = [&](Token token) {
    return std::ranges::any_of(request.sampling.biases, [&](const Bias& bias) {
      const bool is_due = std::ssize(text) >= bias.first && std::ssize(text) < bias.end;
      return bias.token == token && is_due && (bias.prefix.empty() || bias.prefix[0] == text.back());
    });
  };
  const auto raised = std::ranges::find_if(request.sampling.biases, [](const Bias& bias) { return bias.value > 0; });
  if (raised != request.sampling.biases.end()) return raised->token;
  Token token = toy_token(config, std::span(text).subspan(request.start));
  while (is_banned(token)) token = (token + 1) % kVocabulary;
  return token;
}

Config config_from(Dice& dice, DraftMethod method) {
  return {.vocabulary = kVocabulary,
          .chunk_tokens = 8 * dice.between(1, 12),
          .few_keys = 16 * dice.between(1, 4),
          .costs_its_reach = dice.flip(),
          .is_recurrent = dice.flip(),
          .draft_method = method,
          .most_drafts = method == DraftMethod::None ? 0 : dice.between(1, 6),
          .adapts_drafts = dice.flip()};
}

// Where each doubling of the reach has its own plans, only the shortest are made ahead.
bool is_made_late(const Config& config, const PlanKey& key) {
  return config.costs_its_reach && key.reach > config.few_keys;
}

// One call of `generate()`.
struct Call {
  Call(Config given, std::vector<Request> prompts, const Generator::Options& options)
      : config(std::move(given)),
        requests(std::move(prompts)),
        backend(config),
        session(config, backend, {.grow = [this](int32_t capacity) { backend.grow(capacity); }}) {
    for (const Request& request : requests) session.add(request);
    Generator generator(session, backend, options);
    generator.prefill();
    generator.run([](auto /*tokens*/) { return std::vector<size_t>(); });
    tokens = generator.tokens();

    std::vector<bool> ended(requests.size());
    for (const Request& request : requests) texts.push_back(request.text);
    while (std::ssize(texts[0]) < requests[0].max_length && std::ranges::count(ended, false) > 0) {
      for (size_t row = 0; row < texts.size(); ++row) {
        expected.push_back(ended[row] ? kPadding : next_token(config, requests[row], texts[row]));
        texts[row].push_back(expected.back());
        ended[row] = ended[row] || std::ranges::count(options.end_tokens, expected.back()) > 0;
      }
    }
  }

  Config config;
  std::vector<Request> requests;
  ToyBackend backend;
  Session session;
  Tokens tokens;
  Tokens expected;
  std::vector<Tokens> texts;
};

Config contiguous(Config config, int32_t rows) {
  config.sequences = rows;
  config.batch_tokens = rows * std::max(widest_chunk(config), config.most_drafts + 1);
  return config;
}

std::vector<Request> prompts_from(Dice& dice, int32_t rows, int32_t length, int32_t count) {
  std::vector<Request> prompts;
  for (int32_t row = 0; row < rows; ++row) {
    const int32_t start = dice.flip() ? dice.between(0, length - 1) : 0;
    prompts.push_back({.text = dice.tokens(length),
                       .prompt_length = length,
                       .max_length = length + count,
                       .start = start,
                       .sampling = dice.sampling(length),
                       .drafter_start = start});
  }
  return prompts;
}

TEST(Generator, RepliesAreRightForAnyBatchLengthAndKindOfDraft) {
  const int64_t before = runtime::counters().drafts_accepted;
  for (int seed = 0; seed < 1200; ++seed) {
    Dice dice(seed);
    const int32_t rows = dice.between(1, 9);
    Config config = contiguous(config_from(dice, kMethods[seed % 4]), rows);
    config.is_lockstep = rows == 1 || dice.flip();
    config.most_bound_slots = config.is_lockstep && dice.flip() ? 64 : kNoLimit;
    const int32_t length = dice.between(1, 70);
    const Generator::Options options{
        .end_tokens = dice.tokens(dice.between(0, 1)),
        .padding = kPadding,
        .reviews = config.is_lockstep && (dice.flip() || (rows > 1 && config.most_drafts > 0))};
    const Call call(config, prompts_from(dice, rows, length, dice.between(1, 60)), options);
    ASSERT_EQ(call.tokens, call.expected) << "seed " << seed;
    // A reviewed reply runs no step past its end.
    for (int32_t row = 0; options.reviews && config.is_recurrent && row < rows; ++row) {
      const Tokens& text = call.texts[row];
      ASSERT_EQ(call.backend.state(row), Tokens(text.begin() + call.requests[row].start, text.end() - 1))
          << "seed " << seed;
    }
  }
  EXPECT_GT(runtime::counters().drafts_accepted - before, 10000);
}

TEST(Generator, ATextIsPrefilledAgainWhereItOutgrowsItsRope) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const int32_t rows = dice.between(1, 3);
    Config config = contiguous(config_from(dice, kMethods[seed % 4]), rows);
    config.is_lockstep = true;
    const int32_t limit = dice.between(10, 30);
    const Call call(config, prompts_from(dice, rows, 10, 30),
                    {.padding = kPadding, .reviews = rows > 1, .rope_changes_at = limit, .restarts_after = limit});
    ASSERT_EQ(call.tokens, call.expected) << "seed " << seed;
    const auto is_prefill = [](const PlanKey& key) { return key.kind == PlanKind::Prefill && !key.of_drafter; };
    // A last chunk of one generated token is a decode step.
    const int64_t chunks = ceil_div(10, widest_chunk(config)) + ceil_div(limit, widest_chunk(config));
    ASSERT_EQ(std::ranges::count_if(call.backend.runs, is_prefill), chunks) << "seed " << seed;
  }
}

TEST(Generator, RowsThatHaveEndedLeaveTheBatchAndStepsRunAhead) {
  Dice dice(0);
  std::vector<Request> prompts = prompts_from(dice, 7, 5, 100);
  for (Request& prompt : prompts) prompt.sampling = {.biases = {{3, &prompt == &prompts[4] ? -1e9F : 1e9F}}};
  const Call call(contiguous({.vocabulary = kVocabulary, .is_recurrent = true}, 7), prompts,
                  {.end_tokens = {3}, .padding = kPadding});
  EXPECT_EQ(call.tokens, call.expected);
  int32_t rows = 0;
  for (const PlanKey& key : call.backend.runs) rows += key.kind == PlanKind::Decode ? key.rows : 0;
  EXPECT_EQ(rows, 7 + 98);
  EXPECT_EQ(call.backend.most_unread, 2);
}

// A scheduler like vLLM's, which queues steps before it reads earlier ones.
class Server {
 public:
  Server(Config config, Dice& dice)
      : config_(std::move(config)), dice_(dice), backend_(config_), session_(config_, backend_, {}) {
    session_.warm_up();
  }

  const ToyBackend& backend() const { return backend_; }

  // At most `depth` steps are in flight.
  void serve(int requests, size_t depth) {
    std::deque<std::pair<int64_t, std::vector<uint64_t>>> queued;
    while (requests > 0 || !running_.empty()) {
      for (; requests > 0 && std::ssize(running_) < config_.sequences && dice_.between(0, 3) > 0; --requests) admit();
      const Batch batch = schedule();
      if (!batch.entries.empty()) {
        std::vector<uint64_t>& serials = queued.emplace_back(queue(batch, depth > 2), std::vector<uint64_t>()).second;
        for (const Batch::Entry& entry : batch.entries) serials.push_back(session_.sequence(entry.sequence).serial);
      }
      if (queued.size() < (batch.entries.empty() ? 1 : depth)) continue;
      take(session_.result(queued.front().first), queued.front().second);
      queued.pop_front();
    }
  }

 private:
  struct Running {
    Request request;
    Tokens text;
  };

  int64_t queue(const Batch& batch, bool in_background) {
    if (in_background) return BackgroundStep(session_, batch).wait();
    session_.forward(batch);
    return session_.sample();
  }

  // Some go on from the blocks and the snapshot of an earlier prompt.
  void admit() {
    const bool resumes = saved_ && saved_->is_ready && dice_.flip();
    Request request{.text = resumes ? saved_->text : Tokens(),
                    .computed = resumes ? static_cast<int32_t>(saved_->text.size()) : 0};
    std::ranges::copy(dice_.tokens(dice_.flip() ? dice_.between(1, 8) : dice_.between(1, 60)),
                      std::back_inserter(request.text));
    request.prompt_length = static_cast<int32_t>(request.text.size());
    request.max_length = request.prompt_length + dice_.between(1, 25);
    request.sampling = dice_.sampling(request.prompt_length);
    const int32_t sequence = session_.add(request);
    running_[sequence] = {request, request.text};
    if (resumes) session_.add_blocks(sequence, 0, saved_->blocks);
    if (resumes && config_.is_recurrent) session_.restore_snapshot(sequence, 1);
    if (saved_ || request.prompt_length <= 2 * config_.block_size) return;
    saved_ = {sequence, Tokens(request.text.begin(), request.text.begin() + 2L * config_.block_size)};
    if (config_.is_recurrent) session_.save_snapshot(sequence, 2 * config_.block_size, 1);
  }

  Batch schedule() {
    Batch batch;
    int32_t left = config_.batch_tokens;
    for (const auto& [number, running] : running_) {
      const Sequence& sequence = session_.sequence(number);
      const int32_t tokens = std::min(std::max(running.request.prompt_length - sequence.computed, 1), left);
      const int32_t drafts = std::min(config_.most_drafts, left - tokens);
      if (tokens == 0 || dice_.between(0, 7) == 0) continue;
      left -= tokens + drafts;
      batch.entries.push_back({number, tokens, drafts});
      while (std::ssize(sequence.blocks[0]) * config_.block_size <
             sequence.computed + tokens + drafts + config_.most_drafts)
        session_.add_blocks(number, 0, std::array{++blocks_});
      if (saved_ && !saved_->is_ready && saved_->sequence == number &&
          sequence.computed + tokens >= std::ssize(saved_->text)) {
        saved_->blocks.assign(sequence.blocks[0].begin(), sequence.blocks[0].begin() + 2);
        saved_->is_ready = true;
      }
    }
    return batch;
  }

  void take(const Result& result, const std::vector<uint64_t>& serials) {
    for (size_t i = 0; i < result.size(); ++i) {
      if (session_.sequence(result[i].sequence).serial != serials[i]) continue;
      Running& running = running_.at(result[i].sequence);
      for (const Token token : result[i].tokens) {
        EXPECT_EQ(token, next_token(config_, running.request, running.text));
        running.text.push_back(token);
      }
      if (std::ssize(running.text) < running.request.max_length) continue;
      session_.remove(result[i].sequence);
      running_.erase(result[i].sequence);
    }
  }

  struct Saved {
    int32_t sequence;
    Tokens text;
    std::vector<int32_t> blocks = {};
    bool is_ready = false;
  };

  Config config_;
  Dice& dice_;
  ToyBackend backend_;
  Session session_;
  std::map<int32_t, Running> running_;
  std::optional<Saved> saved_;
  int32_t blocks_ = 0;
};

TEST(Session, SequencesOfAPagedCacheComeAndGoAndNeedNoNewPlan) {
  const int64_t before = runtime::counters().drafts_accepted;
  bool has_grouped = false;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Config config = config_from(dice, kMethods[seed % 3]);
    config.sequences = dice.between(1, 20);
    config.batch_tokens = dice.between(8, 200);
    config.context = 160;
    config.block_size = 4 * dice.between(1, 4);
    config.tables = 1;
    config.snapshots = 2;
    config.projected_rows = 8 * dice.between(1, 4);
    Server server(config, dice);
    server.serve(40, config.most_drafts == 0 && dice.flip() ? 3 : 2);
    for (const PlanKey& key : server.backend().runs) {
      ASSERT_TRUE(is_made_late(config, key) || server.backend().prepared.contains(key.name())) << key.name();
      has_grouped |= key.kind == PlanKind::Prefill && key.rows > 1;
    }
    ASSERT_FALSE(HasFailure());
  }
  EXPECT_TRUE(has_grouped);
  EXPECT_GT(runtime::counters().drafts_accepted - before, 10000);
}

TEST(Session, ABatchThatAsksForTokensWhichASequenceLacksIsRefused) {
  const Config config = contiguous({.vocabulary = kVocabulary}, 1);
  ToyBackend backend(config);
  Session session(config, backend, {.grow = [&](int32_t capacity) { backend.grow(capacity); }});
  session.add({.text = {1, 2}});
  EXPECT_THROW(session.add({.text = {1}}), Error);
  EXPECT_THROW(session.forward({{{0, 3}}}), Error);
  EXPECT_THROW(session.result(5), Error);
  EXPECT_TRUE(backend.runs.empty());
}

// Turns that go on, rewrite the last reply, start anew, and are stopped at any plan or token.
TEST(Conversation, RepliesAreRightAfterAnyHistoryAndNeedNoNewPlan) {
  struct Stop {};
  for (int seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    Config config = contiguous(config_from(dice, kMethods[seed % 4]), 1);
    config.is_lockstep = config.has_few_buckets = true;
    config.snapshots = Conversation::kSnapshots;
    if (dice.flip()) config.rings = {"@cache.0"};
    ToyBackend backend(config);
    backend.end_tokens = dice.tokens(dice.between(0, 1));
    Conversation conversation(config, backend, [&](int32_t slots) { backend.grow(slots); },
                              {.end_tokens = backend.end_tokens});
    for (const auto& [key, bytes] : conversation.usual_plans()) backend.prepare(key, bytes);

    Tokens history;
    // What the state can go on from without prefill.
    int64_t kept = 0;
    for (int turn = 0; turn < 8; ++turn) {
      if (dice.between(0, 7) == 0) history.resize(kept = 0);
      Request request{.text = history};
      for (const Token token : dice.tokens(dice.between(2, 60))) request.text.push_back(token);
      const int32_t lasting = static_cast<int32_t>(request.text.size()) - dice.between(1, 2);
      request.max_length = static_cast<int32_t>(request.text.size()) + dice.between(1, 30);
      request.sampling = dice.sampling(static_cast<int32_t>(request.text.size()));

      int32_t patience = dice.between(0, 3) == 0 ? dice.between(1, 40) : kNoLimit;
      backend.before_run = [&] {
        if (--patience == 0) throw Stop();
      };
      backend.prefilled = 0;
      Tokens text = request.text;
      try {
        conversation.reply(request, lasting, [&](Token token) {
          ASSERT_EQ(token, next_token(config, request, text)) << "seed " << seed << ", turn " << turn;
          text.push_back(token);
          backend.before_run();
        });
      } catch (const Stop&) {
        if (text.size() == request.text.size()) {
          // An older snapshot may have made way for this turn's.
          if (config.has_state_rows()) kept = 0;
          continue;
        }
      }
      const bool has_ended = std::ranges::count(backend.end_tokens, text.back()) > 0;
      ASSERT_TRUE(patience == 0 || has_ended || std::ssize(text) == request.max_length) << seed;
      ASSERT_LE(backend.prefilled, std::ssize(request.text) - kept) << "seed " << seed << ", turn " << turn;
      const bool is_rewritten = dice.flip();
      history = text;
      if (is_rewritten) history.resize(lasting);
      kept = is_rewritten || patience == 0 ? lasting : std::ssize(text) - 1;
    }
    for (const PlanKey& key : backend.runs)
      ASSERT_TRUE(is_made_late(config, key) || backend.prepared.contains(key.name())) << key.name();
  }
}

TEST(Conversation, ACacheThatCannotGrowIsEmptiedAndTheNextTurnIsRight) {
  Config config = contiguous({.vocabulary = kVocabulary, .has_few_buckets = true, .few_keys = 16}, 1);
  config.is_lockstep = true;
  ToyBackend backend(config);
  const auto grow = [&](int32_t slots) { slots > 64 ? fail<OutOfMemory>("no room") : backend.grow(slots); };
  Conversation conversation(config, backend, grow, {});
  Request request{.text = Dice(0).tokens(10), .max_length = 100};
  EXPECT_THROW(conversation.reply(request, 0, [](Token /*token*/) {}), OutOfMemory);
  request.max_length = 11;
  Tokens reply;
  conversation.reply(request, 0, [&](Token token) { reply.push_back(token); });
  EXPECT_EQ(reply, Tokens{toy_token(config, request.text)});
}

TEST(Buckets, EachHoldsItsCountsAndWastesLessThanHalf) {
  for (int32_t count = 1; count < 5000; ++count) {
    for (const auto bucket_of : {token_bucket, row_bucket}) {
      ASSERT_GE(bucket_of(count), count);
      ASSERT_LE(bucket_of(count), std::max(count * 3 / 2, 16));
      ASSERT_EQ(bucket_of(bucket_of(count)), bucket_of(count));
    }
  }
  EXPECT_EQ(draft_counts(5), (std::vector{0, 1, 3, 5}));
  EXPECT_EQ(draft_counts(7), (std::vector{0, 1, 3, 7}));
}

TEST(Buckets, OnlyNarrowChunksArePadded) {
  const Config config = contiguous({.chunk_tokens = 2048}, 1);
  std::vector<int32_t> widths;
  for (int32_t left = 5720; left > 0; left -= widths.back()) widths.push_back(chunk_width(config, left));
  EXPECT_EQ(widths, (std::vector{2048, 2048, 1024, 512, 96}));
}

TEST(Buckets, NoChunkReachesPastItsReservedSlotsOrARingsSpareOnes) {
  for (int32_t rows = 1; rows <= 64; ++rows) {
    const Config config = contiguous({.chunk_tokens = rows % 2 == 0 ? 512 : 2048}, rows);
    const std::vector<Sequence> sequences(rows);
    const Planner planner(config, sequences, false);
    for (const int32_t known : {0, 1, widest_chunk(config) - 1, 300}) {
      for (int32_t length = known + 1; length < 1100; length += 1 + rows % 3) {
        const std::vector<Pass> passes = planner.prefill(std::array{Span{0, known, length - known}}, rows);
        ASSERT_EQ(passes.back().spans[0].end(), length);
        ASSERT_EQ(passes.back().key.reach, planner.slots_for_prefill(known, length));
        ASSERT_LE(passes.back().key.width, widest_chunk(config));
      }
    }
  }
}

}  // namespace
}  // namespace torchwick::generate
