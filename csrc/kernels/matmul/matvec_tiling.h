#pragma once

#include <optional>

#include "kernels/kernels.h"

// How the mat-vec kernel spreads a matmul over its threads.
namespace torchwick::kernels {

constexpr int kStrip = ir::BlockFormat::kStrip;

struct MatvecTiling {
  int threads;
  int lanes;
  int rows = 1;
  int columns;
  int unroll = 1;
  // With a staged row, teams may take further columns, so that no more workgroups than these stage it.
  std::optional<int64_t> most_workgroups = {};
  // Whether a barrier keeps all of a step's loads ahead of its arithmetic.
  bool fenced = unroll > 1;
  // Whether the one or two rows pass through workgroup memory.
  bool staged = false;
  // The elements of a weight that a thread loads at once, and the strips that they make if they are quantised.
  int packet = 0;
  int strips = 0;
  // Whether the rows are rounded to bytes first.
  bool rounded = false;

  int columns_of_a_pass() const { return threads / lanes * columns; }
};

bool rounds_rows(const ir::Node& node, const ir::Graph& graph, const Target& target);
MatvecTiling choose_matvec_tiling(const ir::Node& node, const Lowering& lowering);
int64_t passes_for(const ir::Node& node, const MatvecTiling& tiling, const Capabilities& capabilities);
void add_matvec(const ir::Node& node, const MatvecTiling& tiling, Lowering& lowering);

}  // namespace torchwick::kernels
