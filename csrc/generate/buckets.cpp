#include "generate/buckets.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"

namespace torchwick::generate {
namespace {

// Bounds the slots that are reserved and unused, of which each takes 144 KiB in an 8B model.
constexpr int64_t kLargestStep = 1024;

int32_t width_of_rows(const Config& config, int32_t tokens) {
  return std::max(tokens / config.sequences / kNarrowestChunk, 1) * kNarrowestChunk;
}

}  // namespace

int32_t round_up_coarsely(int32_t count, int32_t smallest, int32_t per_doubling) {
  const int64_t step = std::max<int64_t>(smallest, std::min(next_power_of_two(count) / per_doubling / 2, kLargestStep));
  return static_cast<int32_t>(std::min<int64_t>(round_up(count, step), kNoLimit));
}

int32_t token_bucket(int32_t tokens) {
  return tokens < kNarrowestChunk ? tokens : round_up_coarsely(tokens, kNarrowestChunk);
}

// Tensor cores take 16 rows at a time, and padding beyond that would make a batch slower in all than a smaller one.
int32_t row_bucket(int32_t rows) {
  return rows <= 2 * kNarrowestChunk ? rows : round_up_coarsely(rows, 1, rows > 128 && rows <= 256 ? 8 : 4);
}

std::vector<int32_t> buckets_up_to(int32_t most, int32_t (*bucket_of)(int32_t)) {
  std::vector<int32_t> buckets;
  for (int32_t count = 1; count <= most; count = buckets.back() + 1) buckets.push_back(bucket_of(count));
  return buckets;
}

std::vector<int32_t> draft_counts(int32_t most) {
  std::vector<int32_t> counts;
  for (int32_t tokens = 1; tokens <= most; tokens *= 2) counts.push_back(tokens - 1);
  counts.push_back(most);
  return counts;
}

int32_t widest_chunk(const Config& config) { return width_of_rows(config, config.chunk_tokens); }

// A chunk's padding writes keys too, and a window leaves room for no more than the widest chunk.
int32_t chunk_width(const Config& config, int32_t tokens) {
  const int32_t padded = std::min(width_of_rows(config, kFewChunkWidths.back()), widest_chunk(config));
  // Wider passes are always full, since padding would cost them more than they gain.
  if (!config.has_few_buckets && tokens > padded) {
    return padded *
           static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(std::min(tokens, widest_chunk(config)) / padded)));
  }
  if (!config.has_few_buckets) return std::min(round_up_coarsely(tokens, kNarrowestChunk), padded);
  const auto width = std::ranges::lower_bound(kFewChunkWidths, tokens);
  return std::min(width == kFewChunkWidths.end() ? kNoLimit : *width, widest_chunk(config));
}

// Where buckets are far apart, a full pass of a narrower one is better than one that is mostly padding.
int32_t next_chunk(const Config& config, int32_t left) {
  const int32_t width = chunk_width(config, left);
  const bool pads_much = config.has_few_buckets && left > kNarrowestChunk && width > 2 * int64_t{left} + 4;
  return pads_much ? std::ranges::lower_bound(kFewChunkWidths, left)[-1] : std::min(left, width);
}

}  // namespace torchwick::generate
