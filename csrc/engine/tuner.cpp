#include "engine/tuner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <random>

#include "base/error.h"
#include "kernels/tiles.h"

namespace torchwick::engine {
namespace {

constexpr int64_t kDepth = 512;
// Larger products are timed in part, which bounds the time and the memory. They fill a large GPU so many times that a
// tile whose last workgroups leave it half idle loses little.
constexpr int64_t kMostOutputs = 16 * kMiB;
constexpr int64_t kMostLines = 16384;
constexpr int kRounds = 5;

// Eight steps to each doubling keep the file short.
int64_t coarsely(int64_t size) { return round_up(size, std::max<int64_t>(next_power_of_two(size) / 16, 1)); }

}  // namespace

Tuner::Tuner(runtime::Runtime& runtime, const runtime::Adapter& adapter, const std::filesystem::path& folder)
    : runtime_(runtime) {
  const std::string identity =
      fmt::format("{} {} {} {} {} {}", adapter.name, adapter.driver, adapter.backend,
                  adapter.capabilities.max_workgroup_bytes, kMostOutputs, kernels::describe_tiles());
  file_ = folder / fmt::format("tiles-{:016x}.txt", std::hash<std::string>()(identity));
  read_file();
}

size_t Tuner::fastest_tile(int64_t batch, int64_t rows, int64_t columns) {
  columns = std::min({coarsely(columns), kMostOutputs / rows, kMostLines});
  batch = std::min({coarsely(batch), kMostOutputs / (rows * columns), kMostLines / std::max(rows, columns)});
  const Shape shape = {batch, rows, columns};
  const std::lock_guard lock(mutex_);
  if (const auto known = fastest_.find(shape); known != fastest_.end()) return known->second;
  try {
    fastest_.emplace(shape, measure(shape));
  } catch (const OutOfMemory&) {
    return 0;
  }
  write_file();
  return fastest_.at(shape);
}

size_t Tuner::measure(const Shape& shape) {
  const auto [batch, rows, columns] = shape;
  const runtime::Block operands = runtime_.allocate(4 * batch * std::max(rows, columns) * kDepth);
  const runtime::Block products = runtime_.allocate(4 * columns);
  const std::array arguments = {operands.get(), products.get()};

  std::vector<plan::Plan> plans = kernels::tile_trials({batch, rows, columns, kDepth}, runtime_.capabilities());
  runtime_.build_pipelines(plans);
  std::vector<std::shared_ptr<const runtime::Executable>> trials;
  trials.reserve(plans.size());
  for (plan::Plan& plan : plans) trials.push_back(runtime_.load(std::move(plan)));

  // A GPU that has idled speeds up as it goes, so a time counts only against the others of its round.
  std::vector<std::array<double, kRounds>> slowdowns(trials.size());
  for (int round = 0; round < kRounds; ++round) {
    std::vector<double> seconds(trials.size(), std::numeric_limits<double>::infinity());
    for (size_t tile = 0; tile < trials.size(); ++tile) {
      if (!trials[tile]->steps.empty()) seconds[tile] = runtime_.seconds_for(*trials[tile], arguments);
    }
    const double best = std::ranges::min(seconds);
    for (size_t tile = 0; tile < trials.size(); ++tile) {
      slowdowns[tile][round] = seconds[tile] > best ? seconds[tile] / best : 1;
    }
  }
  for (auto& rounds : slowdowns) std::ranges::sort(rounds);
  return std::ranges::min_element(slowdowns, {}, [](auto& sorted) { return sorted[kRounds / 2]; }) - slowdowns.begin();
}

// A line for each shape: its sizes, and then the tile's number. Damage costs only the time to measure again.
void Tuner::read_file() {
  std::ifstream lines(file_);
  Shape shape{};
  for (size_t tile = 0; lines >> shape[0] >> shape[1] >> shape[2] >> tile;) {
    if (tile < kernels::tiles_for(runtime_.capabilities()).size()) fastest_[shape] = tile;
  }
}

// Other processes see the old file or the new one. Without a writable folder, each process measures for itself.
void Tuner::write_file() const {
  std::error_code ignored;
  std::filesystem::create_directories(file_.parent_path(), ignored);
  std::filesystem::path draft = file_;
  draft += fmt::format(".{:x}", std::random_device()());
  {
    std::ofstream lines(draft);
    for (const auto& [shape, tile] : fastest_) lines << fmt::format("{} {}\n", fmt::join(shape, " "), tile);
  }
  std::filesystem::rename(draft, file_, ignored);
}

}  // namespace torchwick::engine
