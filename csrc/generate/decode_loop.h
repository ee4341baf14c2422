#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/runtime.h"

namespace torchwick::generate {

// Plans with their arguments. Those that a loop reads and writes are on the device of `runtime`.
struct Work {
  runtime::Runtime& runtime;
  std::vector<runtime::Memory*> arguments;
  std::function<void(runtime::Submit)> run;
};

// Runs decode steps one ahead of reading their tokens, so that the device never waits for the host.
class DecodeLoop {
 public:
  // Sees each step's tokens, and returns the rows that end with them. An exception stops the loop.
  using Observer = std::function<std::vector<size_t>(std::span<const int64_t>)>;

  // Rows that have ended yield `padding`, if there is one. A loop that does not run ahead waits for each token, so
  // no step runs after the observer has ended the last row.
  DecodeLoop(size_t rows, std::vector<int64_t> end_tokens, std::optional<int64_t> padding, bool runs_ahead);

  // Takes the tokens that are on the device, and those of up to `steps` steps. One more step than was taken may run.
  // The step's first argument has an i64 for each row, which it reads and replaces. Its second has a bool for each row
  // that has ended.
  void run(const Work& step, int64_t steps, const Observer& observer);
  // Takes a token for each row.
  void accept(std::span<int64_t> tokens, const Observer& observer);

  bool has_ended() const;
  bool runs_ahead() const { return runs_ahead_; }
  // Step by step, a token for each row.
  const std::vector<int64_t>& tokens() const { return tokens_; }

 private:
  std::vector<int64_t> end_tokens_;
  std::optional<int64_t> padding_;
  bool runs_ahead_;
  std::vector<uint8_t> ended_;
  std::vector<uint8_t> ended_on_device_;
  std::vector<int64_t> tokens_;
};

}  // namespace torchwick::generate
