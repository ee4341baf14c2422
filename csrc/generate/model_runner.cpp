#include "generate/model_runner.h"

#include <algorithm>

#include "generate/buckets.h"

namespace torchwick::generate {

void Capacity::reserve(int32_t slots) {
  if (slots <= slots_) return;
  const int32_t larger = round_up_coarsely(slots, smallest_);
  grow_(larger);
  slots_ = larger;
}

ModelRunner::ModelRunner(const Config& config, const std::vector<Sequence>& sequences, Backend& backend,
                         Capacity& capacity, bool of_drafter)
    : config_(config),
      backend_(backend),
      capacity_(capacity),
      planner_(config, sequences, of_drafter),
      inputs_(config, sequences) {
  if (of_drafter ? config.drafter_is_recurrent : config.has_state_rows()) states_.emplace(config, backend, of_drafter);
}

Input ModelRunner::begin(Pass& pass, PassHeader header) {
  if (!config_.is_paged()) {
    capacity_.reserve(pass.key.reach);
    header.capacity = capacity_.slots();
    planner_.fit(pass.key, capacity_.slots());
  }
  if (states_ && !pass.spans.empty()) states_->arrange(pass);
  return inputs_.of(pass, header);
}

void ModelRunner::run(Pass& pass, PassHeader header) {
  const Input input = begin(pass, header);
  backend_.run(pass.key, input);
}

void ModelRunner::prepare(Pass pass) {
  if (!config_.is_paged()) {
    planner_.fit(pass.key, std::max(capacity_.slots(), round_up_coarsely(pass.key.reach, config_.few_keys)));
    // Such a plan can be traced only over a cache of its own size.
    if (pass.key.has_one_capacity && pass.key.reach != capacity_.slots()) return;
  }
  backend_.prepare(pass.key, inputs_.of(pass, {}).size());
}

}  // namespace torchwick::generate
