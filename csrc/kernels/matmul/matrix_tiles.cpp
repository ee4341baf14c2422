#include "kernels/matmul/matrix_tiles.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <limits>
#include <vector>

#include "kernels/matmul/tiled_matmul.h"

namespace torchwick::kernels {
namespace {

constexpr int64_t kSide = 16;
constexpr int64_t kTileColumns[] = {32, 64, 128, 160, 192, 256};
// With more matrices, the sums of a subgroup that stages both operands spill.
constexpr int64_t kMostMatricesEach = 14;
// A unit runs workgroups by itself, as NVIDIA's SM and AMD's CU do.
constexpr int64_t kThreadsOfAUnit = 512;

// Four subgroups lie one below the other, and share only the weights. Two such workgroups fill a unit's registers.
constexpr int64_t kStreamingColumns = 64;
constexpr int64_t kStreamingBand = 4 * kSide;
constexpr int64_t kTallestStreamingTile = 256;

// Microseconds on an H100, whose proportions other GPUs roughly share. Only workgroups that share a unit hide the
// first two.
constexpr double kStepLatency = 0.64;
constexpr double kStreamedLatency = 0.68 / 64;
constexpr double kStagedElement = 0.0017 / 64;
constexpr double kProduct = 0.000023 / 64;
constexpr double kStreamedProduct = 0.000016 / 64;
constexpr double kStoredOutput = 0.0003;
constexpr double kSumDispatch = 5;
constexpr double kSummedPart = 0.000001;

// The share of a subgroup that loads the fewest matrices, among those that keep about so many subgroups busy.
std::optional<Tile> shared_out(Tile tile, int64_t subgroups) {
  const int64_t rows = tile.rows / kSide;
  const int64_t columns = tile.columns / kSide;
  std::optional<Tile> best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (tile.rows_each = rows; tile.rows_each > 0; --tile.rows_each) {
    for (tile.columns_each = 1; tile.columns_each <= columns; ++tile.columns_each) {
      const int64_t each = tile.rows_each * tile.columns_each;
      if (rows % tile.rows_each != 0 || columns % tile.columns_each != 0 || each > kMostMatricesEach) continue;
      const int64_t count = rows * columns / each;
      const int64_t cost = 16 * std::abs(count - subgroups) + tile.rows_each + tile.columns_each;
      if (count > 2 * subgroups || cost >= least) continue;
      least = cost;
      best = tile;
    }
  }
  return best;
}

bool fits(const Tile& tile, const Capabilities& limits) {
  const MatrixShape& shape = *limits.matrices;
  const int64_t each = tile.rows_each * tile.columns_each * shape.rows * shape.columns;
  return matrix_workgroup_bytes(tile, shape) <= limits.max_workgroup_bytes &&
         tile.rows * tile.columns / each * shape.subgroup_size <= limits.max_workgroup_threads;
}

// The only shape for which tiles have been tuned.
bool is_tuned(const MatrixShape& shape) {
  return shape.rows == kSide && shape.columns == kSide && shape.subgroup_size == 32 && !shape.f32_operands;
}

// Each thread has 32 sums. This fits the specification's workgroup memory, unless its operands are f32.
Tile modest_tile(int64_t rows, const MatrixShape& shape) {
  const int64_t own_rows = shape.subgroup_size >= 32 ? 32 : 16;
  return {rows <= 32 ? 32 : 64, 64, 32, own_rows / shape.rows, 32 * shape.subgroup_size / own_rows / shape.columns};
}

// Loading wide weights bounds a matmul of few rows. There the estimate flatters all but these tiles, by up to a fifth.
bool suits_few_rows(const MatrixWork& work, const Tile& tile) {
  return work.columns >= 512 && tile.rows >= work.rows &&
         (tile.columns == 128 || (tile.columns == 256 && tile.rows > 32));
}

std::vector<Tile> tiles_for(const MatrixWork& work, const MatrixShape& shape, const Capabilities& limits) {
  std::vector<Tile> tiles;
  if (is_tuned(shape)) {
    const int64_t fewest_blocks = ceil_div(work.rows, kTallestStagedTile);
    for (const int64_t blocks : {fewest_blocks, 2 * fewest_blocks}) {
      for (const int64_t columns : kTileColumns) {
        const int64_t rows = round_up(ceil_div(work.rows, blocks), kSide);
        // Converting floats takes many threads. Short tiles of a batch, such as experts', are plenty.
        const bool wants_threads = work.converted == 2 && (rows > 64 || work.batch == 1);
        const int64_t subgroups = rows * columns < 64 * 64 ? 4 : wants_threads ? 16 : 8;
        const std::optional<Tile> tile = shared_out({rows, columns, work.depth <= 32 ? 32 : 64, 1, 1}, subgroups);
        if (tile && fits(*tile, limits)) tiles.push_back(*tile);
      }
    }
    const auto suits = [&](const Tile& tile) { return suits_few_rows(work, tile); };
    if (std::ranges::any_of(tiles, suits)) std::erase_if(tiles, std::not_fn(suits));
    if (work.is_halved && work.batch == 1 && work.rows > kTallestStagedTile) {
      const int64_t rows = round_up(ceil_div(work.rows, ceil_div(work.rows, kTallestStreamingTile)), kStreamingBand);
      for (const int64_t step : {128, 64}) {
        const Tile tile = {rows, kStreamingColumns, step, rows / kStreamingBand, kStreamingColumns / kSide, false};
        if (fits(tile, limits)) tiles.push_back(tile);
      }
    }
  }
  if (const Tile modest = modest_tile(work.rows, shape); tiles.empty() && fits(modest, limits)) return {modest};
  return tiles;
}

double microseconds_for(const MatrixWork& work, const MatrixTiling& tiling, const Target& target) {
  const auto& [tile, splits] = tiling;
  const int64_t units = std::max<int64_t>(target.profile.busy_threads / kThreadsOfAUnit, 1);
  const int64_t workgroups =
      work.batch * ceil_div(work.rows, tile.rows) * ceil_div(work.columns, tile.columns) * splits;
  const int64_t each_unit = ceil_div(workgroups, units);
  // A unit has no more memory than one workgroup may take, where compute shares a queue with graphics.
  const int64_t together =
      target.capabilities.max_workgroup_bytes / matrix_workgroup_bytes(tile, *target.capabilities.matrices);
  const auto steps = static_cast<double>(ceil_div(split_span(work.depth, splits), tile.step));
  const auto outputs = static_cast<double>(tile.rows * tile.columns);
  const auto depth = steps * static_cast<double>(tile.step);
  const double staged = static_cast<double>(tile.columns) + 0.25 * static_cast<double>(tile.rows);
  const double latency = (steps + 2) * kStepLatency + (tile.stages_left ? 0 : depth * kStreamedLatency);
  const double busy =
      depth * (tile.stages_left ? kStagedElement * staged + kProduct * outputs : kStreamedProduct * outputs) +
      kStoredOutput * outputs;
  const auto parts = static_cast<double>(splits * work.batch * work.rows * work.columns);
  return static_cast<double>(ceil_div(each_unit, together)) * latency + static_cast<double>(each_unit) * busy +
         (splits > 1 ? kSumDispatch + kSummedPart * parts : 0);
}

// Only staging can leave out what lies past the end of a split.
bool has_whole_steps(int64_t depth, const MatrixTiling& tiling) {
  const int64_t span = split_span(depth, tiling.splits);
  return depth % tiling.tile.step == 0 && span % tiling.tile.step == 0 && ceil_div(depth, span) == tiling.splits;
}

}  // namespace

std::optional<MatrixTiling> choose_matrix_tiling(const MatrixWork& work, const Target& target) {
  std::optional<MatrixTiling> best;
  double least = std::numeric_limits<double>::infinity();
  for (const Tile& tile : tiles_for(work, *target.capabilities.matrices, target.capabilities)) {
    for (int64_t splits = work.fewest_splits; splits <= work.most_splits; ++splits) {
      if (!tile.stages_left && !has_whole_steps(work.depth, {tile, splits})) continue;
      const double time = microseconds_for(work, {tile, splits}, target);
      if (time >= least) continue;
      least = time;
      best = {tile, splits};
    }
  }
  return best;
}

}  // namespace torchwick::kernels
