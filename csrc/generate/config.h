#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace torchwick::generate {

using Token = int32_t;
using Tokens = std::vector<Token>;

constexpr int32_t kNoLimit = std::numeric_limits<int32_t>::max();

enum class DraftMethod : uint8_t {
  None,
  // N-grams of the text so far.
  Lookup,
  // An MTP or EAGLE head, which reads each token with the target's hidden state for the one before.
  Head,
  // A smaller model.
  Assistant,
};

// What a session's plans and buffers are made for.
struct Config {
  // The most that run at once. Buffers have a row for each, and one more that takes the writes of padding.
  int32_t sequences = 1;
  int32_t vocabulary = 0;
  // The most tokens in a batch. The buffers of hidden states have a row for each, and one for padding.
  int32_t batch_tokens = 0;
  // The most tokens in one pass of prefill. Longer ones gain little, and hold up Ctrl-C and the display.
  int32_t chunk_tokens = 512;
  // Prefill has only the widths in `kFewChunkWidths`, and one reach. Then all plans can be made ahead, and kept.
  bool has_few_buckets = false;
  // The longest text that plans should serve. A contiguous cache may grow past it.
  int32_t context = 0;

  // A paged KV cache has blocks of this size, which the caller hands out. Zero gives each sequence one block, which
  // grows: a contiguous cache.
  int32_t block_size = 0;
  // Layers that keep different tokens, as those with a window do, have different block tables.
  int32_t tables = 0;
  // Attention takes this many keys without a second dispatch. A contiguous cache also starts at that size.
  int32_t few_keys = 512;
  // Past this capacity a contiguous cache exceeds a binding, and each size has plans of its own.
  int32_t most_bound_slots = kNoLimit;
  // A pass works on all slots within its reach, used or not, as an indexer does. Each doubling then has its own plans.
  bool costs_its_reach = false;
  // An encoder has no KV cache, and takes each text in one pass.
  bool is_encoder = false;
  bool is_recurrent = false;
  // How many copies can be kept of the state that cannot be cut back.
  int32_t snapshots = 0;
  // The contiguous caches of windows, if there are snapshots. A ring forgets old slots, so it has rows for those too.
  std::vector<std::string> rings = {};

  // A model that pools, or an early stage of a pipeline, chooses no tokens.
  bool samples = true;
  // If not zero, passes leave hidden states, and logits are made from this many at a time.
  int32_t projected_rows = 0;
  // All sequences have one length, and take part in every batch.
  bool is_lockstep = false;
  // Data-parallel replicas pool their tokens in sparse layers, so their passes must have the same sizes.
  bool has_replicas = false;

  DraftMethod draft_method = DraftMethod::None;
  int32_t most_drafts = 0;
  // If not, every round has the most drafts.
  bool adapts_drafts = true;
  bool drafter_is_recurrent = false;
  int32_t drafter_context = kNoLimit;
  // The lengths of the n-grams that a lookup matches.
  int32_t shortest_match = 1;
  int32_t longest_match = 32;

  // For thinking budgets: the marks around a thought, and one more that a model may close it with.
  Tokens thought_start = {};
  Tokens thought_end = {};
  Tokens natural_thought_end = {};

  bool is_paged() const { return block_size > 0; }
  bool has_state_rows() const { return is_recurrent || !rings.empty(); }
  int32_t spare_sequence() const { return sequences; }
};

}  // namespace torchwick::generate
