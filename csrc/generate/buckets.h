#pragma once

#include <array>
#include <vector>

#include "generate/config.h"

// A plan has fixed shapes, so each count is rounded up to one of a few buckets.
namespace torchwick::generate {

// The rows that the mat-vec takes at once.
constexpr int32_t kNarrowestChunk = 8;
// For a module that is kept, or exported. Each has shaders of its own, for which someone waits.
constexpr std::array<int32_t, 4> kFewChunkWidths = {kNarrowestChunk, 32, 128, 512};
// How many of the best scores a draw may rank, short of the whole vocabulary. The fewer, the quicker.
constexpr std::array<int32_t, 3> kRankedScores = {0, 64, 256};

// To so many sizes between powers of two, or more where those are far apart.
int32_t round_up_coarsely(int32_t count, int32_t smallest, int32_t per_doubling = 2);
// A few tokens have kernels for their exact count.
int32_t token_bucket(int32_t tokens);
// These lie closer together, since a row that pads a batch costs nearly as much as a sequence, in every step.
int32_t row_bucket(int32_t rows);
// All that counts up to `most` fall into, in order.
std::vector<int32_t> buckets_up_to(int32_t most, int32_t (*bucket_of)(int32_t));

// The counts of drafts that have plans: a round has 1, 2, 4, 8 or 16 tokens, or the most that it may.
std::vector<int32_t> draft_counts(int32_t most);
// The most tokens of each row in a pass of prefill over a contiguous cache.
int32_t widest_chunk(const Config& config);
// The bucket of such a pass, and how many of the tokens that are `left` the next one takes.
int32_t chunk_width(const Config& config, int32_t tokens);
int32_t next_chunk(const Config& config, int32_t left);

}  // namespace torchwick::generate
