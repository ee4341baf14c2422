#pragma once

#include <optional>
#include <string>

#include "kernels/codegen/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {

// Whether each head's keys are one page, which may be far longer than they are as yet.
bool has_one_page(const ir::Node& attention);
bool has_many_keys(const ir::Node& attention, const Target& target);

// For attention_rows.wgsl, whose workgroups take `rows` rows.
int64_t row_block_count(const ir::Node& attention, int64_t rows);

// What the attention kernels share: the keys may be split over workgroups, whose results a second dispatch joins.
class AttentionSplits {
 public:
  static constexpr int64_t kShortestSpan = 64;

  // `workgroups` is the number without splitting.
  AttentionSplits(const ir::Node& node, int64_t workgroups, int64_t shortest_span, Lowering& lowering);

  int64_t workgroups() const { return workgroups_ * splits_; }

  // For attention_store.wgsl. With `has_quads`, the kernel can give it four outputs at once.
  void add_stores(Hooks& hooks, bool has_quads = false) const;
  // For attention_keys.wgsl. With `as_strips`, a packet decodes to its Strip.
  // Returns whether keys and values are loaded as f16.
  bool add_keys(Hooks& hooks, int key_packet, int value_packet, bool as_strips = false) const;
  // Adds the mask, the bounds and the parameters, and then the dispatch.
  void add_dispatch(Hooks& hooks, std::string name) const;
  // These two take the place of those in the kernels of attention_rows.wgsl.
  bool add_row_keys(Hooks& hooks, int key_packet, int value_packet) const;
  void add_row_dispatch(Hooks& hooks, std::string name, int64_t block_rows,
                        std::optional<int64_t> workgroups = {}) const;
  // Comes last.
  void add_merge() const;

 private:
  void add_final_stores(Hooks& hooks, bool has_quads) const;
  void add_scoring(Hooks& hooks) const;
  int64_t rows() const;

  const ir::Node& node_;
  Lowering& lowering_;
  int64_t workgroups_;
  int64_t splits_;
  ir::Expr partial_;
};

}  // namespace torchwick::kernels
