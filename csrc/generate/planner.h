#pragma once

#include "generate/batch.h"
#include "generate/sequence.h"

namespace torchwick::generate {

// Cuts a batch's spans into forward passes of the few shapes that have plans, for the target model or its drafter.
class Planner {
 public:
  Planner(const Config& config, const std::vector<Sequence>& sequences, bool of_drafter);

  // One row for each span. It writes slots up to before `end`.
  Pass decode(PlanKind kind, std::vector<Span> spans, int32_t width, int32_t end, int32_t least_rows) const;
  // They keep the scheduler's order, so that shared blocks are filled before they are used.
  std::vector<Pass> prefill(std::span<const Span> spans, int32_t least_rows) const;
  // Pads a pass, or makes an idle one, so that it has the size that replicas have agreed on.
  Pass padded_to(int32_t tokens, std::optional<Pass> pass) const;

  // The slots that a contiguous cache needs for the prefill of `start` to `end`, whose last chunk is padded.
  int32_t slots_for_prefill(int32_t start, int32_t end) const;
  // Settles a contiguous pass's reach, now that the cache has room for it.
  void fit(PlanKey& key, int32_t capacity) const;

  // For a paged cache, or few buckets. The passes of very long texts need other plans, but no other shaders.
  std::vector<Pass> usual_prefills() const;
  std::vector<Pass> usual_decodes(PlanKind kind, int32_t width, int32_t most_rows) const;

 private:
  int32_t rows_for(size_t spans, int32_t least_rows) const;
  int32_t blocks_for(int32_t slots) const;
  int32_t next_stop(const Sequence& sequence, int32_t slot) const;
  std::vector<Pass> in_rows(std::vector<Span> spans, int32_t least_rows) const;
  std::vector<Pass> packed(std::span<const Span> spans) const;
  std::vector<Pass> grouped(std::vector<Pass> passes, std::span<const Span> spans) const;

  const Config& config_;
  const std::vector<Sequence>& sequences_;
  bool of_drafter_;
  bool is_recurrent_;
  int32_t block_size_;
  int32_t most_tokens_;
  // The reaches that have plans: for a row of one sequence, and for a packed one.
  std::vector<int32_t> reaches_;
  std::vector<int32_t> packed_reaches_;
  // The shapes in which a recurrent model takes several short chunks.
  std::vector<PlanKey> groups_;
};

}  // namespace torchwick::generate
