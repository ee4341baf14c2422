#include "generate/planner.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/arithmetic.h"
#include "generate/buckets.h"

namespace torchwick::generate {
namespace {

// Attention splits more than a few keys by how many there may be.
constexpr std::array<int32_t, 4> kMoreKeys = {1 << 14, 1 << 16, 1 << 18, 1 << 20};
constexpr std::array<int32_t, 2> kGroupRows = {16, 4};
constexpr int32_t kWidestGroup = 64;

int32_t first_from(const std::vector<int32_t>& sizes, int32_t needed) {
  return *std::ranges::lower_bound(sizes, std::min(needed, sizes.back()));
}

}  // namespace

Planner::Planner(const Config& config, const std::vector<Sequence>& sequences, bool of_drafter)
    : config_(config),
      sequences_(sequences),
      of_drafter_(of_drafter),
      is_recurrent_(of_drafter ? config.drafter_is_recurrent : config.is_recurrent),
      block_size_(config.is_encoder ? 1 : config.block_size),
      most_tokens_(token_bucket(std::max(std::min(config.batch_tokens, config.chunk_tokens), kNarrowestChunk))) {
  if (!config.is_paged()) {
    reaches_ = {1, config.few_keys + 1};
    return;
  }
  const auto whole_blocks = [&](int32_t slots) { return blocks_for(slots) * block_size_; };
  std::set<int32_t> reaches = {whole_blocks(config.context), whole_blocks(std::min(config.few_keys, config.context))};
  for (const int32_t keys : kMoreKeys) reaches.insert(whole_blocks(std::min(keys, config.context)));
  for (int64_t keys = config.few_keys; config.costs_its_reach && keys < config.context; keys *= 2)
    reaches.insert(whole_blocks(static_cast<int32_t>(keys)));
  reaches_.assign(reaches.begin(), reaches.end());
  packed_reaches_ = {whole_blocks(config.costs_its_reach ? std::max(config.few_keys, most_tokens_) : kMoreKeys[0])};
  for (const int32_t reach : reaches_) {
    if (reach > packed_reaches_.back()) packed_reaches_.push_back(reach);
  }

  // A group would take the rows of state on which the verifying of drafts has paused.
  if (!is_recurrent_ || config.most_drafts > 0) return;
  for (const int32_t rows : kGroupRows) {
    for (const int32_t width : buckets_up_to(kWidestGroup, token_bucket)) {
      if (rows <= config.sequences && width >= kNarrowestChunk && rows * width <= most_tokens_)
        groups_.push_back({PlanKind::Prefill, rows, width, reaches_[std::min<size_t>(1, reaches_.size() - 1)]});
    }
  }
}

int32_t Planner::blocks_for(int32_t slots) const { return static_cast<int32_t>(ceil_div(slots, block_size_)); }

// A caller with a contiguous cache waits for each new plan, so its batch shrinks only by halves.
int32_t Planner::rows_for(size_t spans, int32_t least_rows) const {
  const int32_t rows = std::max(static_cast<int32_t>(spans), least_rows);
  if (!config_.is_paged()) return std::min(static_cast<int32_t>(next_power_of_two(rows)), config_.sequences);
  return config_.has_replicas && !of_drafter_ ? token_bucket(rows) : row_bucket(rows);
}

Pass Planner::decode(PlanKind kind, std::vector<Span> spans, int32_t width, int32_t end, int32_t least_rows) const {
  const int32_t reach = config_.is_paged() ? first_from(reaches_, end) : end;
  return {{kind, rows_for(spans.size(), least_rows), width, reach, of_drafter_}, std::move(spans)};
}

void Planner::fit(PlanKey& key, int32_t capacity) const {
  key.has_one_capacity = capacity > config_.most_bound_slots;
  if (config_.costs_its_reach && !key.has_one_capacity) {
    const int64_t reach = std::max<int64_t>(next_power_of_two(key.reach), config_.few_keys);
    key.reach = static_cast<int32_t>(std::min<int64_t>(reach, config_.most_bound_slots));
    return;
  }
  const bool has_one_reach = config_.has_few_buckets && key.kind == PlanKind::Prefill;
  if (key.has_one_capacity || (key.reach <= config_.few_keys && !has_one_reach)) {
    key.reach = key.has_one_capacity ? capacity : config_.few_keys;
    return;
  }
  // Even for a short context: a software adapter splits attention by how many keys there may be, from here on.
  int64_t reach = std::max(round_up_coarsely(config_.context, 1), kMoreKeys[0]);
  while (reach < capacity) reach *= 4;
  key.reach = static_cast<int32_t>(std::min<int64_t>(reach, config_.most_bound_slots));
}

int32_t Planner::slots_for_prefill(int32_t start, int32_t end) const {
  while (start < end) start += chunk_width(config_, end - start);
  return start;
}

std::vector<Pass> Planner::prefill(std::span<const Span> spans, int32_t least_rows) const {
  if (spans.empty()) return {};
  if (!config_.is_paged()) return in_rows({spans.begin(), spans.end()}, least_rows);
  return groups_.empty() ? packed(spans) : grouped(packed(spans), spans);
}

std::vector<Pass> Planner::in_rows(std::vector<Span> spans, int32_t least_rows) const {
  std::vector<Pass> passes;
  while (const int32_t longest = std::ranges::max(spans, {}, &Span::count).count) {
    const int32_t width = chunk_width(config_, longest);
    const int32_t end = std::ranges::max(spans, {}, &Span::start).start + width;
    Pass& pass = passes.emplace_back(decode(PlanKind::Prefill, spans, width, end, least_rows));
    for (size_t i = 0; i < spans.size(); ++i) {
      const int32_t taken = pass.spans[i].count = std::min(spans[i].count, width);
      spans[i].start += taken;
      spans[i].row += taken;
      spans[i].count -= taken;
    }
  }
  return passes;
}

// A pass ends where a snapshot is due, and at each edge of a picture.
int32_t Planner::next_stop(const Sequence& sequence, int32_t slot) const {
  if (of_drafter_) return kNoLimit;
  const auto snapshot = sequence.snapshots_due.upper_bound(slot);
  const int32_t stop = snapshot == sequence.snapshots_due.end() ? kNoLimit : snapshot->first;
  const auto picture = std::ranges::upper_bound(sequence.pictures, slot, {}, &Picture::end);
  if (picture == sequence.pictures.end()) return stop;
  return std::min(stop, picture->first > slot ? picture->first : picture->end);
}

std::vector<Pass> Planner::packed(std::span<const Span> spans) const {
  const int32_t reach = first_from(packed_reaches_, std::ranges::max(spans, {}, &Span::end).end());
  std::vector<Pass> passes;
  std::vector<Span> parts;
  int32_t tokens = 0;
  int32_t blocks = 0;
  const auto finish = [&] {
    if (parts.empty()) return;
    const PlanKey key{PlanKind::Prefill, 1, token_bucket(std::max(tokens, kNarrowestChunk)), reach, of_drafter_};
    passes.push_back({key, std::exchange(parts, {}), true});
    tokens = blocks = 0;
  };
  for (Span rest : spans) {
    const Sequence& sequence = sequences_[rest.sequence];
    // A recurrence follows one text along a row.
    const bool is_alone = is_recurrent_ || next_stop(sequence, rest.start) != kNoLimit;
    while (rest.count > 0) {
      const bool overflows = config_.is_encoder && tokens + rest.count > most_tokens_;
      if (is_alone || overflows || blocks + blocks_for(rest.end()) > reach / block_size_) finish();
      Span& part = parts.emplace_back(rest);
      if (!config_.is_encoder)
        part.count = std::min({rest.count, most_tokens_ - tokens, next_stop(sequence, rest.start) - rest.start});
      tokens += part.count;
      blocks += blocks_for(part.end());
      rest = {rest.sequence, part.end(), rest.count - part.count, rest.row + part.count};
      if (tokens < most_tokens_ && !is_alone) continue;
      finish();
      const auto due = sequence.snapshots_due.find(rest.start);
      if (!of_drafter_ && due != sequence.snapshots_due.end()) passes.back().snapshot = due->second;
    }
  }
  finish();
  return passes;
}

// Final chunks are batched if they have the same bucket, and no other sequence needs their blocks in this step.
std::vector<Pass> Planner::grouped(std::vector<Pass> passes, std::span<const Span> spans) const {
  std::unordered_map<int32_t, int32_t> users;
  std::unordered_map<int32_t, int32_t> ends;
  for (const Span& span : spans) {
    ends[span.sequence] = span.end();
    for (const auto& blocks : sequences_[span.sequence].blocks) {
      for (const int32_t block : std::span(blocks).first(blocks_for(span.end()))) ++users[block];
    }
  }
  const auto can_wait = [&](const Pass& pass) {
    const Span& span = pass.spans[0];
    const Sequence& sequence = sequences_[span.sequence];
    if (!pass.is_packed || pass.snapshot || span.end() < ends[span.sequence] || span.start < sequence.pictures_end())
      return false;
    return std::ranges::all_of(sequence.blocks, [&](const auto& blocks) {
      return std::all_of(blocks.begin() + span.start / block_size_, blocks.begin() + blocks_for(span.end()),
                         [&](int32_t block) { return users[block] == 1; });
    });
  };

  for (const PlanKey& shape : groups_) {
    const auto fits = [&](const Pass& pass) {
      return pass.key.width == shape.width && pass.spans[0].end() <= shape.reach && can_wait(pass);
    };
    while (std::ranges::count_if(passes, fits) >= shape.rows) {
      Pass group{shape};
      std::erase_if(passes, [&](const Pass& pass) {
        if (std::ssize(group.spans) == shape.rows || !fits(pass)) return false;
        group.spans.push_back(pass.spans[0]);
        return true;
      });
      passes.push_back(std::move(group));
    }
  }
  return passes;
}

// A pass can be padded along only one side, so decoding always has the width of the most drafts.
Pass Planner::padded_to(int32_t tokens, std::optional<Pass> pass) const {
  const int32_t width = config_.most_drafts + 1;
  const auto rows = static_cast<int32_t>(ceil_div(tokens, width));
  Pass padded = pass ? std::move(*pass) : decode(PlanKind::Decode, {}, width, 1, 0);
  padded.key.rows = padded.is_packed ? 1 : rows;
  padded.key.width = padded.is_packed ? rows * width : width;
  return padded;
}

std::vector<Pass> Planner::usual_prefills() const {
  std::vector<Pass> passes;
  if (!config_.is_paged()) {
    for (const int32_t width : kFewChunkWidths)
      passes.push_back(decode(PlanKind::Prefill, {}, chunk_width(config_, width), 1, config_.sequences));
    return passes;
  }
  const bool pads_to_others = config_.has_replicas && !of_drafter_;
  for (const int32_t width :
       buckets_up_to(std::max(most_tokens_, pads_to_others ? config_.sequences : 0), token_bucket)) {
    if (width >= kNarrowestChunk)
      passes.push_back({{PlanKind::Prefill, 1, width, packed_reaches_[0], of_drafter_}, {}, true});
  }
  for (const PlanKey& shape : groups_) passes.push_back({shape});
  return passes;
}

std::vector<Pass> Planner::usual_decodes(PlanKind kind, int32_t width, int32_t most_rows) const {
  const bool pads_to_others = config_.has_replicas && !of_drafter_;
  if (pads_to_others) most_rows = std::max(most_rows, most_tokens_ / width);
  std::vector<Pass> passes;
  for (const int32_t rows : buckets_up_to(most_rows, pads_to_others ? token_bucket : row_bucket)) {
    for (const int32_t reach : std::span(reaches_).first(std::min<size_t>(2, reaches_.size())))
      passes.push_back({{kind, rows, width, reach, of_drafter_}});
  }
  return passes;
}

}  // namespace torchwick::generate
