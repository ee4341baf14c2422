#pragma once

#include <functional>

#include "generate/inputs.h"
#include "generate/planner.h"
#include "generate/state_rows.h"

namespace torchwick::generate {

// The capacity of a contiguous KV cache, which a model and its drafter have in common.
class Capacity {
 public:
  // Moves what each cache holds to one of so many slots.
  using Grow = std::function<void(int32_t)>;

  Capacity(const Config& config, Grow grow) : smallest_(config.few_keys), grow_(std::move(grow)) {}

  int32_t slots() const { return slots_; }
  void reserve(int32_t slots);

 private:
  int32_t smallest_;
  Grow grow_;
  int32_t slots_ = 0;
};

// Queues the forward passes of one model, the target or its drafter, over that model's state.
class ModelRunner {
 public:
  ModelRunner(const Config& config, const std::vector<Sequence>& sequences, Backend& backend, Capacity& capacity,
              bool of_drafter);

  const Planner& planner() const { return planner_; }
  // Null for a model whose state can all be cut back.
  StateRows* states() { return states_ ? &*states_ : nullptr; }

  // Makes room for the pass, and may reorder its spans. Returns its input.
  Input begin(Pass& pass, PassHeader header = {});
  void run(Pass& pass, PassHeader header = {});
  // A contiguous cache need not have room for the pass yet.
  void prepare(Pass pass);

 private:
  const Config& config_;
  Backend& backend_;
  Capacity& capacity_;
  Planner planner_;
  Inputs inputs_;
  std::optional<StateRows> states_;
};

}  // namespace torchwick::generate
