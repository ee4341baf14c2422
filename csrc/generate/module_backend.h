#pragma once

#include <deque>

#include "generate/backend.h"
#include "runtime/instance.h"

namespace torchwick::generate {

// Runs a session's plans on the GPU.
class ModuleBackend : public Backend {
 public:
  // Adds a plan that its module lacks. Without one, that throws `Unsaved`.
  using Trace = std::function<void(PlanKey key, size_t input_bytes)>;

  // A drafter's plans are in a module of its own, if there is one. Both bind the session's variables.
  ModuleBackend(runtime::Instance& target, runtime::Instance* drafter, Trace trace);

  void prepare(const PlanKey& key, size_t input_bytes) override;
  void run(const PlanKey& key, std::span<const std::byte> input) override;
  void resume() override;
  void write(std::string_view buffer, int64_t offset, std::span<const std::byte> data) override;
  void copy_row(std::string_view buffer, int32_t rows, int32_t from, int32_t to) override;
  void start_read(std::string_view buffer, int64_t bytes) override;
  void finish_read(std::span<std::byte> to) override;
  void synchronize() override;
  void abandon() override;

 private:
  runtime::Instance& instance_for(const PlanKey& key) const;
  runtime::Submit when() const;

  runtime::Instance& target_;
  runtime::Instance* drafter_;
  Trace trace_;
  std::deque<runtime::PendingDownload> reads_;
};

}  // namespace torchwick::generate
