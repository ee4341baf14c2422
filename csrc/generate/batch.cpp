#include "generate/batch.h"

#include "base/error.h"

namespace torchwick::generate {

std::string_view PlanKey::kind_name() const {
  constexpr std::string_view kNames[] = {"prefill",     "decode", "follow",     "draft",      "project",
                                         "keep_logits", "bias",   "penalize",   "mask",       "choose",
                                         "accept",      "tally",  "copy_state", "clear_state"};
  return kNames[static_cast<int>(kind)];
}

std::string PlanKey::name() const {
  return fmt::format("{}{}-{}x{}-{}-{}{}{}", of_drafter ? "drafter-" : "", kind_name(), rows, width,
                     has_one_capacity ? "of" : "within", reach, draws ? "-draws" : "", keeps_scores ? "-scores" : "");
}

}  // namespace torchwick::generate
