#pragma once

#include <deque>
#include <functional>
#include <map>

#include "generate/backend.h"
#include "generate/inputs.h"

namespace torchwick::generate {

// The toy's next token. It depends on each token that it sees and on that one's place, so one lost slot changes it.
Token toy_token(const Config& config, std::span<const Token> seen);

// Does on the host what a module's plans would do for the toy, and throws where they would go out of bounds.
class ToyBackend : public Backend {
 public:
  explicit ToyBackend(const Config& config);

  void prepare(const PlanKey& key, size_t input_bytes) override;
  void run(const PlanKey& key, std::span<const std::byte> input) override;
  void resume() override;
  void write(std::string_view buffer, int64_t offset, std::span<const std::byte> data) override;
  void copy_row(std::string_view buffer, int32_t rows, int32_t from, int32_t to) override;
  void start_read(std::string_view buffer, int64_t bytes) override;
  void finish_read(std::span<std::byte> to) override;
  void synchronize() override {}
  void abandon() override;

  void grow(int32_t capacity);
  // The tokens that a row of the target's recurrent state has read.
  const Tokens& state(int32_t row) const { return models_[0].states.at(row); }

  // Decoding leaves a recurrent state alone from one of these on.
  Tokens end_tokens;
  std::map<std::string, size_t> prepared;
  std::vector<PlanKey> runs;
  size_t most_unread = 0;
  int64_t prefilled = 0;
  // Is called before each plan, and may throw.
  std::function<void()> before_run;

 private:
  struct Model {
    // By block, or by sequence. Each slot holds its token.
    std::map<int32_t, Tokens> cache;
    std::vector<Tokens> states;
  };

  int32_t& own(int32_t sequence, int32_t column) {
    return sequences_.at(sequence * SequenceRow::width(config_) + column);
  }
  Token& cached(Model& model, int32_t sequence, int32_t slot);
  int32_t readable(const DecodeRow& row);
  Token predict(const PlanKey& key, int32_t sequence, int32_t start, int32_t slot, const Tokens* state);
  void leave(int32_t row, Token token);
  void prefill(const PlanKey& key, std::span<const std::byte> input);
  void decode(const PlanKey& key, std::span<const std::byte> input);
  void guess(const PlanKey& key, std::span<const std::byte> input);
  void accept(const PlanKey& key, std::span<const std::byte> input);

  Config config_;
  int32_t capacity_ = 0;
  std::array<Model, 2> models_;
  Tokens sequences_;
  Tokens tables_;
  // A hidden state is the token that it predicts.
  Tokens hidden_;
  std::vector<float> logits_;
  // Of a paused round: each row's sequence, and the tokens that it read.
  std::vector<std::pair<int32_t, Tokens>> uncommitted_;
  std::deque<Tokens> reads_;
};

}  // namespace torchwick::generate
