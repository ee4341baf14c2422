#include "kernels/matmul/matrix_tiles.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <iterator>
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

// These stage only the weights, and load the halved rows straight from memory. Each has 2, 4 or 8 subgroups, since
// other counts leave some of a unit's cores idle.
constexpr Tile kStreamingTiles[] = {
    {16, 64, 64, 1, 2, LeftLoads::Early},     {32, 64, 64, 1, 4, LeftLoads::Early},
    {48, 64, 64, 3, 2, LeftLoads::Early},     {48, 32, 128, 3, 2, LeftLoads::Early, 2},
    {64, 64, 64, 2, 4, LeftLoads::Early},     {64, 64, 128, 2, 4, LeftLoads::Early, 2},
    {64, 32, 128, 1, 2, LeftLoads::Early, 2}, {80, 64, 64, 5, 2, LeftLoads::Early},
    {96, 64, 128, 3, 4, LeftLoads::Early, 2}, {128, 64, 64, 4, 4, LeftLoads::Early},
    {128, 64, 128, 2, 4, LeftLoads::Early},   {128, 64, 128, 4, 4, LeftLoads::Early, 2},
    {160, 64, 128, 5, 4, LeftLoads::Late, 2}, {192, 64, 128, 3, 4, LeftLoads::Early},
    {256, 64, 64, 4, 4, LeftLoads::Late},     {256, 64, 128, 4, 4, LeftLoads::Late},
};

constexpr int64_t kLongestStreamingStep = 128;
constexpr int64_t kMostMatricesOnAmd = 18;

// Microseconds on an H100, whose proportions other GPUs roughly share. Only workgroups that share a unit hide the
// latency.
constexpr double kStepLatency = 0.64;
constexpr double kStagedElement = 0.0017 / 64;
constexpr double kProduct = 0.000023 / 64;
constexpr double kStoredOutput = 0.0003;
constexpr double kSumDispatch = 5;
constexpr double kSummedPart = 0.000001;

// The same for streaming tiles, whose latency is that of one subgroup's share of the work, or of their steps.
constexpr double kStreamingStart = 1.6;
constexpr double kStreamingStep = 0.72;
constexpr double kLatencyOfAShare = 11;
constexpr double kStreamedWeight = 14.6e-6;
constexpr double kStreamedProduct = 0.13e-6;
constexpr double kLoadedWeight = 2.0e-6;
constexpr double kLoadedInput = 7.8e-6;
constexpr double kStreamedOutput = 56e-6;
constexpr double kStreamedSumDispatch = 2.5;
constexpr double kStreamedPart = 0.6e-6;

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
  return matrix_workgroup_bytes(tile, shape, false) <= limits.max_workgroup_bytes &&
         subgroups_in(tile, shape) * shape.subgroup_size <= limits.max_workgroup_threads;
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

// Only staging can leave out what lies past the end of the depth. Short steps suit weights of few bytes.
std::vector<Tile> streaming_tiles(const MatrixWork& work, const Capabilities& limits) {
  std::vector<Tile> tiles;
  if (!work.can_stream || !is_tuned(*limits.matrices)) return tiles;
  std::ranges::copy_if(kStreamingTiles, std::back_inserter(tiles), [&](const Tile& tile) {
    const bool is_needlessly_short = work.depth % (2 * tile.step) == 0 && tile.step < kLongestStreamingStep &&
                                     (!work.has_quantized_weights || tile.left == LeftLoads::Late);
    return work.depth % tile.step == 0 && !is_needlessly_short && fits(tile, limits);
  });
  if (!limits.matrices->sets_subgroup_size) return tiles;
  // AMD's GPUs, whose subgroups have two sizes, hold each operand twice, and so spill sooner.
  std::erase_if(tiles, [](const Tile& tile) { return tile.rows_each * tile.columns_each > kMostMatricesOnAmd; });
  for (Tile& tile : tiles) {
    const int64_t held = tile.rows_each * (tile.columns_each + tile.step / kSide / tile.parts);
    if (held > kMostMatricesOnAmd) tile.left = LeftLoads::Late;
  }
  return tiles;
}

std::vector<Tile> staging_tiles(const MatrixWork& work, const MatrixShape& shape, const Capabilities& limits) {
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
  }
  if (const Tile modest = modest_tile(work.rows, shape); tiles.empty() && fits(modest, limits)) return {modest};
  return tiles;
}

// What a workgroup takes of its unit's time, and the time that it waits besides.
struct Cost {
  double busy;
  double latency;
};

Cost staging_cost(const Tile& tile, int64_t span) {
  const auto steps = static_cast<double>(ceil_div(span, tile.step));
  const auto outputs = static_cast<double>(tile.rows * tile.columns);
  const double staged = static_cast<double>(tile.columns) + 0.25 * static_cast<double>(tile.rows);
  const double depth = steps * static_cast<double>(tile.step);
  return {depth * (kStagedElement * staged + kProduct * outputs) + kStoredOutput * outputs, (steps + 2) * kStepLatency};
}

Cost streaming_cost(const Tile& tile, int64_t span, const MatrixShape& shape) {
  const auto outputs = static_cast<double>(tile.rows * tile.columns);
  // Each subgroup loads its own matrices of both operands.
  const double loads =
      outputs / kSide *
      (kLoadedWeight / static_cast<double>(tile.rows_each) + kLoadedInput / static_cast<double>(tile.columns_each));
  const double along_depth = kStreamedWeight * static_cast<double>(tile.columns) + kStreamedProduct * outputs + loads;
  const double busy = static_cast<double>(span) * along_depth + kStreamedOutput * outputs;
  const double of_share = kLatencyOfAShare * busy / static_cast<double>(subgroups_in(tile, shape));
  return {busy, kStreamingStart + std::max(of_share, kStreamingStep * static_cast<double>(ceil_div(span, tile.step)))};
}

// A unit has no more memory than one workgroup may take, where compute shares a queue with graphics. Streaming tiles
// may run out of registers first.
int64_t workgroups_of_a_unit(const MatrixWork& work, const Tile& tile, const Capabilities& limits) {
  const int64_t by_memory =
      limits.max_workgroup_bytes / matrix_workgroup_bytes(tile, *limits.matrices, work.runs_along_depth);
  const int64_t subgroups = tile.rows_each * tile.columns_each >= 10 ? 8 : 12;
  return tile.stages_left() ? by_memory : std::min(by_memory, subgroups / subgroups_in(tile, *limits.matrices));
}

double microseconds_for(const MatrixWork& work, const MatrixTiling& tiling, const Target& target) {
  const auto& [tile, splits] = tiling;
  const int64_t units = std::max<int64_t>(target.profile.busy_threads / kThreadsOfAUnit, 1);
  const int64_t workgroups =
      work.batch * ceil_div(work.rows, tile.rows) * ceil_div(work.columns, tile.columns) * splits;
  const int64_t each_unit = ceil_div(workgroups, units);
  const int64_t waves = ceil_div(each_unit, workgroups_of_a_unit(work, tile, target.capabilities));
  const int64_t span = split_span(work.depth, splits, tile.step);
  const Cost cost =
      tile.stages_left() ? staging_cost(tile, span) : streaming_cost(tile, span, *target.capabilities.matrices);
  const auto parts = static_cast<double>(splits * work.batch * work.rows * work.columns);
  const double summing =
      tile.stages_left() ? kSumDispatch + kSummedPart * parts : kStreamedSumDispatch + kStreamedPart * parts;
  return static_cast<double>(waves) * cost.latency + static_cast<double>(each_unit) * cost.busy +
         (splits > 1 ? summing : 0);
}

}  // namespace

std::optional<MatrixTiling> choose_matrix_tiling(const MatrixWork& work, const Target& target) {
  std::vector<Tile> tiles = streaming_tiles(work, target.capabilities);
  if (tiles.empty()) tiles = staging_tiles(work, *target.capabilities.matrices, target.capabilities);
  std::optional<MatrixTiling> best;
  double least = std::numeric_limits<double>::infinity();
  for (const Tile& tile : tiles) {
    for (int64_t splits = work.fewest_splits; splits <= work.most_splits; ++splits) {
      const double time = microseconds_for(work, {tile, splits}, target);
      if (time >= least) continue;
      least = time;
      best = {tile, splits};
    }
  }
  return best;
}

}  // namespace torchwick::kernels
