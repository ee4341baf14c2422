#include "generate/inputs.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace torchwick::generate {
namespace {

void append(Input& input, std::span<const std::byte> bytes) { input.insert(input.end(), bytes.begin(), bytes.end()); }

// An assistant's positions count from the first token that it sees.
std::array<int32_t, kMostAxes> offsets_of(const Sequence& sequence, const Config& config, bool of_drafter) {
  if (of_drafter && config.draft_method == DraftMethod::Assistant) return {-sequence.drafter_start};
  return sequence.offsets;
}

int32_t drafter_room(const Sequence& sequence, const Config& config) {
  int32_t room = config.drafter_context;
  for (const auto& blocks : sequence.blocks)
    room = std::min(room, static_cast<int32_t>(blocks.size()) * config.block_size);
  return room;
}

}  // namespace

int32_t table_width(const Config& config) {
  return static_cast<int32_t>(ceil_div(int64_t{config.context} + 2L * config.most_drafts + 2, config.block_size));
}

// A contiguous cache has no block to spare. A pass over it is padded only once a sequence has left, and uses that
// one's.
int32_t Inputs::padding_sequence() const {
  if (config_.is_paged()) return config_.spare_sequence();
  return static_cast<int32_t>(std::ranges::find(sequences_, 0U, &Sequence::serial) - sequences_.begin());
}

std::vector<DecodeRow> Inputs::rows(std::span<const Span> spans, int32_t count, int32_t spare, bool of_drafter) const {
  std::vector<DecodeRow> rows;
  for (const Span& span : spans) {
    const Sequence& sequence = sequences_[span.sequence];
    rows.push_back({.sequence = span.sequence,
                    .count = span.count,
                    .start = of_drafter ? sequence.drafter_start : sequence.start,
                    // The scheduler has found room for the target's tokens, so their input need not follow the blocks.
                    .room = of_drafter ? drafter_room(sequence, config_) : kNoLimit,
                    .row = span.row,
                    .adapter = sequence.adapter,
                    .forced = sequence.forced.value_or(-1),
                    .offsets = offsets_of(sequence, config_, of_drafter)});
  }
  rows.resize(count, {.sequence = spare, .row = config_.batch_tokens});
  return rows;
}

PrefillToken Inputs::token_at(const Span& span, int32_t column, bool of_drafter) const {
  const Sequence& sequence = sequences_[span.sequence];
  const int32_t slot = span.start + column;
  PrefillToken token{.sequence = span.sequence,
                     .slot = slot,
                     .start = of_drafter ? sequence.drafter_start : sequence.start,
                     .end = config_.is_encoder ? span.end() : slot + 1,
                     .row = config_.batch_tokens};
  if (column >= span.count) return token;
  const bool is_head = of_drafter && config_.draft_method == DraftMethod::Head;
  token.token = sequence.text.at(slot + (is_head ? 1 : 0));
  token.is_token = 1;
  token.row = of_drafter && !is_head ? token.row : span.row + column;
  token.adapter = sequence.adapter;
  token.type = slot >= sequence.second_text[0] && slot < sequence.second_text[1] ? 1 : 0;
  token.offsets = offsets_of(sequence, config_, of_drafter);
  const auto next = std::ranges::upper_bound(sequence.pictures, slot, {}, &Picture::end);
  if (!of_drafter && next != sequence.pictures.end()) token.offsets.fill(next->offset_before);
  return token;
}

void Inputs::add_prefill(const Pass& pass, Input& input) const {
  const PrefillToken padding{.sequence = padding_sequence(), .row = config_.batch_tokens};
  const int32_t block_size = config_.is_encoder ? 1 : config_.block_size;
  std::vector<PrefillToken> tokens;
  std::vector<int32_t> places;
  for (const Span& span : pass.spans) {
    // The padding of a contiguous row goes into its own next slots, which a later pass overwrites.
    const int32_t columns = config_.is_paged() ? span.count : pass.key.width;
    for (int32_t column = 0; column < columns; ++column) {
      tokens.push_back(token_at(span, column, pass.key.of_drafter));
      tokens.back().base = static_cast<int32_t>(places.size()) * block_size;
    }
    if (!pass.is_packed) tokens.resize(tokens.size() + pass.key.width - columns, padding);
    for (int32_t block = 0; pass.is_packed && block * block_size < span.end(); ++block)
      places.push_back(span.sequence * table_width(config_) + block);
  }
  tokens.resize(static_cast<size_t>(pass.key.rows) * pass.key.width, padding);
  append(input, bytes_of(tokens));
  if (!pass.is_packed || config_.is_encoder) return;
  places.resize(pass.key.reach / block_size, padding.sequence * table_width(config_));
  append(input, bytes_of(places));
}

Input Inputs::of(const Pass& pass, PassHeader header) const {
  Input input;
  append(input, std::as_bytes(std::span(&header, 1)));
  if (pass.key.kind == PlanKind::Prefill) {
    add_prefill(pass, input);
  } else {
    append(input, bytes_of(rows(pass.spans, pass.key.rows, padding_sequence(), pass.key.of_drafter)));
  }
  return input;
}

}  // namespace torchwick::generate
