#pragma once

#include "kernels/hooks.h"
#include "kernels/kernels.h"

namespace torchwick::kernels {

bool has_many_keys(const ir::Node& attention, const Target& target);

// What both attention kernels share: the keys may be split over workgroups, whose results a second dispatch joins.
class AttentionSplits {
 public:
  // `workgroups` is the number without splitting.
  AttentionSplits(const ir::Node& node, int64_t workgroups, Lowering& lowering);

  // For attention_store.wgsl.
  void add_stores(Hooks& hooks) const;
  // For attention_keys.wgsl.
  void add_keys(Hooks& hooks, int key_packet, int value_packet) const;
  // Adds the mask, the bounds and the parameters, and then the dispatches.
  void finish(Hooks& hooks, std::string name) const;

 private:
  void add_final_stores(Hooks& hooks) const;
  int64_t rows() const;

  const ir::Node& node_;
  Lowering& lowering_;
  int64_t workgroups_;
  int64_t splits_;
  ir::Expr partial_;
};

}  // namespace torchwick::kernels
