#include "kernels/matmul/tiles.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

using namespace ir::matmul;

// By their need for workgroup memory.
constexpr Tile kTiles[] = {
    {64, 64, 16, 1, 1},   {32, 128, 16, 2, 2}, {64, 128, 16, 2, 2},  {64, 64, 32, 1, 1},
    {128, 128, 16, 4, 2}, {32, 128, 32, 2, 1}, {128, 128, 32, 2, 2},
};

constexpr int64_t kTimedDepth = 512;
constexpr int64_t kMostTimedLines = 16384;

// Eight steps to each doubling keep the sizes to tune few.
int64_t coarsely(int64_t size) { return round_up(size, std::max<int64_t>(next_power_of_two(size) / 16, 1)); }

// Both operands are argument 0, and every row of the results overwrites argument 1.
Trials tile_trials(std::vector<int64_t> dims, std::span<const Tile> tiles, const Target& target) {
  const int64_t each_line = dims[kBatch] * dims[kDepth];
  Trials trials{{4 * each_line * std::max(dims[kRows], dims[kColumns]), 4 * dims[kColumns]}, {}};
  ir::Graph graph;
  const ir::BufferId operands = graph.add_buffer(trials.argument_bytes[0], true);
  const ir::BufferId products = graph.add_buffer(trials.argument_bytes[1], true);
  const ir::Layout one_row({{dims[kBatch] * dims[kRows], 0}, {dims[kColumns], 1}});
  const auto all_of = [](ir::BufferId buffer, int64_t count) {
    return ir::load(buffer, ir::DType::F32, ir::Layout::contiguous(count));
  };
  ir::Node node{
      .family = ir::Family::Matmul,
      .inputs = {all_of(operands, each_line * dims[kRows]), {}, {}, all_of(operands, each_line * dims[kColumns])},
      .stores = {{ir::load(products, ir::DType::F32, one_row), ir::result(kRight, ir::DType::F32)}}};
  node.dims = std::move(dims);

  for (const Tile& tile : tiles) {
    Lowering lowering{graph, target};
    if (tile.rows <= node.dims[kRows]) TiledMatmul(node, 1, lowering).add_plain(tile);
    trials.plans.push_back({.argument_count = 2, .scratch_bytes = {}, .dispatches = std::move(lowering.dispatches)});
  }
  return trials;
}

}  // namespace

int64_t row_class(int64_t rows, const Target& target) {
  return target.variants.rows.value_or(*std::lower_bound(kRowClasses.begin(), kRowClasses.end() - 1, rows));
}

// Larger matmuls are timed in part, which bounds the time and the memory. They fill the GPU so many times that a tile
// whose last workgroups leave it half idle loses little.
Tile fastest_tile(int64_t batch, int64_t rows, int64_t columns, const Target& target) {
  const int64_t outputs = target.profile.timed_outputs;
  if (outputs == 0) return kTiles[0];
  const auto fits = [&](const Tile& tile) {
    return plain_workgroup_bytes(tile) <= target.capabilities.max_workgroup_bytes;
  };
  const auto tiles = std::span<const Tile>(kTiles).first(std::ranges::count_if(kTiles, fits));
  const int64_t lines = std::min(kMostTimedLines, target.capabilities.max_binding_bytes / (4 * kTimedDepth));
  rows = std::min(rows, lines);
  columns = std::min({coarsely(columns), outputs / rows, lines});
  batch = std::min({coarsely(batch), outputs / (rows * columns), lines / std::max(rows, columns)});
  return tiles[target.best_of({
      .name = fmt::format("tiles-{}x{}x{}-of-{}", batch, rows, columns, tiles.size()),
      .count = tiles.size(),
      .has_good_default = false,
      .make_trials =
          [&] {
            return tile_trials({batch, rows, columns, kTimedDepth}, tiles, target);
          },
  })];
}

}  // namespace torchwick::kernels
