#pragma once

#include <cstddef>

#include "generate/batch.h"

namespace torchwick::generate {

// What a session needs of a module and its device. Work takes effect in the order of the calls.
class Backend {
 public:
  virtual ~Backend() = default;

  // Makes sure of a plan without running it.
  virtual void prepare(const PlanKey& key, size_t input_bytes) = 0;
  // Queues a plan. One that verifies drafts over recurrent state pauses before it changes that state.
  virtual void run(const PlanKey& key, std::span<const std::byte> input) = 0;
  virtual void resume() = 0;

  virtual void write(std::string_view buffer, int64_t offset, std::span<const std::byte> data) = 0;
  // In a buffer of the target's that consists of so many `rows`.
  virtual void copy_row(std::string_view buffer, int32_t rows, int32_t from, int32_t to) = 0;
  // Reads finish in the order in which they were started.
  virtual void start_read(std::string_view buffer, int64_t bytes) = 0;
  virtual void finish_read(std::span<std::byte> to) = 0;
  virtual void synchronize() = 0;
  // Drops the reads that were not finished, and the rest of a plan that has paused.
  virtual void abandon() = 0;
};

}  // namespace torchwick::generate
