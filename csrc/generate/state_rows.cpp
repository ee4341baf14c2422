#include "generate/state_rows.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "generate/buckets.h"

namespace torchwick::generate {

// The rows that pad a pass hold no sequence's state, and one more lets two sequences change places.
int32_t StateRows::prefill_row(const Config& config) {
  if (!config.is_paged()) return config.sequences;
  int32_t most_padding = 0;
  for (int32_t rows = 1; rows <= config.sequences; ++rows)
    most_padding = std::max(most_padding, row_bucket(rows) - rows);
  return config.sequences + most_padding + 1;
}

int32_t StateRows::count(const Config& config) {
  return prefill_row(config) + (config.is_paged() ? 2 : 0) + config.snapshots;
}

StateRows::StateRows(const Config& config, Backend& backend, bool of_drafter)
    : config_(config),
      backend_(backend),
      of_drafter_(of_drafter),
      is_recurrent_(of_drafter ? config.drafter_is_recurrent : config.is_recurrent),
      prefill_row_(prefill_row(config)),
      rows_(config.sequences, prefill_row_ + 1),
      owners_(prefill_row_ + 1, kNobody) {
  if (config.is_paged()) return;
  // Beside a contiguous cache, all sequences start together, each in its own row.
  std::iota(rows_.begin(), rows_.end(), 0);
  std::ranges::copy(rows_, owners_.begin());
}

void StateRows::prepare() {
  if (!is_recurrent_) return;
  if (!config_.is_paged()) backend_.prepare({.kind = PlanKind::ClearState, .of_drafter = of_drafter_}, 0);
  backend_.prepare({.kind = PlanKind::CopyState, .of_drafter = of_drafter_}, 2 * sizeof(int32_t));
}

void StateRows::copy(int32_t from, int32_t to) {
  const std::array rows = {from, to};
  if (is_recurrent_)
    backend_.run({.kind = PlanKind::CopyState, .of_drafter = of_drafter_}, std::as_bytes(std::span(rows)));
  // A plan has one size, and a ring grows.
  for (const std::string& ring : config_.rings) backend_.copy_row(ring, count(config_), from, to);
}

void StateRows::clear() {
  if (is_recurrent_) backend_.run({.kind = PlanKind::ClearState, .of_drafter = of_drafter_}, {});
}

void StateRows::leave(int32_t sequence) {
  std::ranges::replace(owners_, sequence, kNobody);
  rows_[sequence] = prefill_row_ + 1;
}

void StateRows::move(int32_t sequence, int32_t row) {
  copy(rows_[sequence], row);
  leave(sequence);
  rows_[sequence] = row;
  owners_[row] = sequence;
}

// The last free row is none that a pass uses.
void StateRows::park(int32_t sequence) {
  int32_t row = prefill_row_ - 1;
  while (owners_.at(row) != kNobody) --row;
  move(sequence, row);
}

void StateRows::save(int32_t sequence, int32_t snapshot) { copy(rows_[sequence], row_of_snapshot(snapshot)); }

void StateRows::restore(int32_t sequence, int32_t snapshot) {
  if (!config_.is_paged()) return copy(row_of_snapshot(snapshot), rows_[sequence]);
  rows_[sequence] = row_of_snapshot(snapshot);
  park(sequence);
}

void StateRows::line_up(Pass& pass) {
  const auto count = static_cast<int32_t>(pass.spans.size());
  const auto row_of = [&](const Span& span) { return rows_[span.sequence]; };
  const auto is_stranger = [&](int32_t owner) {
    return owner != kNobody && std::ranges::count(pass.spans, owner, &Span::sequence) == 0;
  };
  const std::span<const int32_t> used = std::span(owners_).first(pass.key.rows);
  while (true) {
    const auto late = std::ranges::find_if(pass.spans, [&](const Span& span) { return row_of(span) >= count; });
    const bool is_padding_free = std::ranges::count(used.subspan(count), kNobody) == pass.key.rows - count;
    if (late == pass.spans.end() && is_padding_free) break;
    if (const auto free = std::ranges::find(used, kNobody) - used.begin(); free < count) {
      move(late->sequence, static_cast<int32_t>(free));
    } else {
      park(*std::ranges::find_if(used, is_stranger));
    }
  }
  std::ranges::sort(pass.spans, {}, row_of);
}

void StateRows::arrange(Pass& pass) {
  if (!pass.is_packed) return line_up(pass);
  const int32_t sequence = pass.spans[0].sequence;
  const int32_t present = owners_[prefill_row_];
  if (present == sequence) return;
  if (present != kNobody) park(present);
  move(sequence, prefill_row_);
}

}  // namespace torchwick::generate
