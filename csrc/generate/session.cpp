// A session's sequences, and the making of plans ahead of their use. `steps.cpp` queues steps, and `results.cpp` reads
// them back.

#include "generate/session.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "generate/buckets.h"

namespace torchwick::generate {

Session::Session(Config config, Backend& backend, Hooks hooks, const DraftPolicy::Costs& costs)
    : config_(std::move(config)),
      backend_(backend),
      hooks_(std::move(hooks)),
      sequences_(config_.sequences),
      capacity_(config_, hooks_.grow),
      runner_(config_, sequences_, backend, capacity_, false),
      sampler_(config_, sequences_, backend, hooks_.see_scores),
      speculation_(config_, costs) {
  if (config_.draft_method == DraftMethod::Head || config_.draft_method == DraftMethod::Assistant)
    drafter_.emplace(config_, sequences_, backend, capacity_, sampler_);
}

int32_t Session::add(Request request) {
  const auto free = std::ranges::find(sequences_, 0U, &Sequence::serial);
  if (free == sequences_.end()) fail("the session has room for {} sequences, and all are in use", config_.sequences);
  *free = {std::move(request)};
  free->serial = ++serials_;
  free->blocks.resize(config_.tables);
  if (config_.draft_method == DraftMethod::Lookup)
    free->lookup.emplace(std::span(free->text).subspan(free->drafter_start), config_.shortest_match,
                         config_.longest_match);
  const auto number = static_cast<int32_t>(free - sequences_.begin());
  if (config_.samples) sampler_.start(number);
  return number;
}

void Session::remove(int32_t sequence) {
  sequences_.at(sequence) = {};
  if (StateRows* states = runner_.states()) states->leave(sequence);
  if (drafter_) drafter_->leave(sequence);
}

void Session::add_blocks(int32_t sequence, int32_t table, std::span<const int32_t> blocks) {
  std::vector<int32_t>& own = sequences_.at(sequence).blocks.at(table);
  const int64_t width = table_width(config_);
  if (std::ssize(own) + std::ssize(blocks) > width) fail("a block table holds {} blocks, and was given more", width);
  const int64_t first = (table * (config_.sequences + 1L) + sequence) * width + std::ssize(own);
  if (!blocks.empty()) backend_.write(kTables, first * static_cast<int64_t>(sizeof(int32_t)), std::as_bytes(blocks));
  own.insert(own.end(), blocks.begin(), blocks.end());
}

void Session::put_tokens(int32_t sequence, int32_t slot, std::span<const Token> tokens) {
  Tokens& text = sequences_.at(sequence).text;
  text.resize(std::max(text.size(), slot + tokens.size()));
  std::ranges::copy(tokens, text.begin() + slot);
}

void Session::restore_snapshot(int32_t sequence, int32_t snapshot) { runner_.states()->restore(sequence, snapshot); }

void Session::save_snapshot(int32_t sequence, int32_t slots, int32_t snapshot) {
  sequences_.at(sequence).snapshots_due[slots] = snapshot;
}

void Session::rewind() {
  catch_up();
  for (Sequence& sequence : sequences_) {
    sequence.computed = sequence.drafted = 0;
    sequence.is_new = true;
    sequence.drafter_follows = false;
  }
  if (StateRows* states = runner_.states()) states->clear();
}

int32_t Session::slots_for_prefill(int32_t start, int32_t end) const {
  return runner_.planner().slots_for_prefill(start, end);
}

void Session::prepare(int32_t end, bool with_drafts) {
  runner_.prepare(runner_.planner().decode(PlanKind::Decode, {}, 1, end, config_.sequences));
  if (!with_drafts || config_.most_drafts == 0) return;
  // A model that cannot take a round fails here. The plans of other widths are made when they are first used.
  const int32_t width = 1 + (drafter_ && config_.adapts_drafts ? 1 : config_.most_drafts);
  runner_.prepare(runner_.planner().decode(PlanKind::Decode, {}, width, end, config_.sequences));
  if (drafter_) drafter_->prepare(config_.sequences, width, end);
}

void Session::warm_up() {
  std::vector<int32_t> widths;
  for (const int32_t count : draft_counts(config_.most_drafts)) {
    if (config_.adapts_drafts || count == 0 || count == config_.most_drafts) widths.push_back(count + 1);
  }
  for (const int32_t width : config_.is_encoder ? std::span<int32_t>() : widths) {
    for (Pass& pass : runner_.planner().usual_decodes(PlanKind::Decode, width, config_.sequences))
      runner_.prepare(std::move(pass));
  }
  for (Pass& pass : runner_.planner().usual_prefills()) runner_.prepare(std::move(pass));
  if (StateRows* states = runner_.states()) states->prepare();
  if (config_.samples) sampler_.prepare(widths);
  if (drafter_) drafter_->prepare(widths);
}

}  // namespace torchwick::generate
