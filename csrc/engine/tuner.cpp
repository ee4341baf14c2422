#include "engine/tuner.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>

#include "base/error.h"
#include "base/files.h"
#include "kernels/codegen/wgsl_text.h"

namespace torchwick::engine {
namespace {

constexpr int kRounds = 5;
// A trial is not quite the real kernel, so a smaller lead may not be real.
constexpr double kClearLead = 1.1;

}  // namespace

Tuner::Tuner(runtime::Runtime& runtime, const runtime::Adapter& adapter, const kernels::Target& target,
             const std::filesystem::path& folder)
    : runtime_(runtime) {
  const Capabilities& capabilities = target.capabilities;
  std::string identity =
      fmt::format("{} {} {} {} {} {}", adapter.name, adapter.driver, adapter.backend, target.profile.name,
                  capabilities.min_subgroup_size, capabilities.has_exact_halves);
  for (const auto& [name, text] : kernels::embedded_wgsl()) identity += text;
  file_ = folder / fmt::format("tuning-{:016x}.txt", std::hash<std::string>()(identity));
  read_file();
}

size_t Tuner::best_of(const kernels::Candidates& candidates) {
  const std::lock_guard lock(mutex_);
  const auto known = best_.find(candidates.name);
  if (known != best_.end() && known->second < candidates.count) return known->second;
  if (candidates.count == 1 || (candidates.has_good_default && time_left_.count() <= 0)) return 0;

  const auto start = std::chrono::steady_clock::now();
  try {
    const size_t best = measure(candidates);
    best_[candidates.name] = best;
    if (candidates.has_good_default) time_left_ -= std::chrono::steady_clock::now() - start;
    write_file();
    return best;
  } catch (const OutOfMemory&) {
    return 0;
  }
}

size_t Tuner::measure(const kernels::Candidates& candidates) {
  auto [argument_bytes, plans] = candidates.make_trials();
  std::vector<runtime::Block> blocks;
  std::vector<runtime::Memory*> arguments;
  arguments.reserve(argument_bytes.size());
  for (const int64_t bytes : argument_bytes) arguments.push_back(blocks.emplace_back(runtime_.allocate(bytes)).get());

  runtime_.build_pipelines(plans);
  std::vector<std::shared_ptr<const runtime::Executable>> trials;
  trials.reserve(plans.size());
  for (plan::Plan& plan : plans) trials.push_back(runtime_.load(std::move(plan)));

  // A GPU that has idled speeds up as it goes, so a time counts only against the others of its round.
  std::vector<std::array<double, kRounds>> slowdowns(trials.size());
  for (int round = 0; round < kRounds; ++round) {
    std::vector<double> seconds(trials.size(), std::numeric_limits<double>::infinity());
    for (size_t candidate = 0; candidate < trials.size(); ++candidate) {
      if (!trials[candidate]->steps.empty()) seconds[candidate] = runtime_.seconds_for(*trials[candidate], arguments);
    }
    if (candidates.has_good_default) seconds[0] /= kClearLead;
    const double best = std::ranges::min(seconds);
    for (size_t candidate = 0; candidate < trials.size(); ++candidate) {
      slowdowns[candidate][round] = seconds[candidate] > best ? seconds[candidate] / best : 1;
    }
  }
  for (auto& rounds : slowdowns) std::ranges::sort(rounds);
  return std::ranges::min_element(slowdowns, {}, [](auto& sorted) { return sorted[kRounds / 2]; }) - slowdowns.begin();
}

// A line for each set of candidates: its name and the best of them. Damage costs only the time to measure again.
void Tuner::read_file() {
  std::ifstream lines(file_);
  std::string name;
  for (size_t best = 0; lines >> name >> best;) best_[name] = best;
}

// Without a writable folder, each process measures for itself.
void Tuner::write_file() const {
  std::string lines;
  for (const auto& [name, best] : best_) lines += fmt::format("{} {}\n", name, best);
  try_to_replace(file_, lines);
}

}  // namespace torchwick::engine
