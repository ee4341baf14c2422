#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <string>

#include "kernels/target.h"
#include "runtime/devices.h"

namespace torchwick::engine {

// Autotunes kernels by timing them on one device, and remembers the best in a file that may be deleted at any time.
class Tuner {
 public:
  Tuner(runtime::Runtime& runtime, const runtime::Adapter& adapter, const kernels::Target& target,
        const std::filesystem::path& folder);

  size_t best_of(const kernels::Candidates& candidates);

 private:
  size_t measure(const kernels::Candidates& candidates);
  void read_file();
  void write_file() const;

  runtime::Runtime& runtime_;
  std::filesystem::path file_;
  Mutex mutex_;
  std::map<std::string, size_t> best_;
  // Kernels with a good default gain little, so a process spends only so long on them. It leaves the rest to the next.
  std::chrono::steady_clock::duration time_left_ = std::chrono::milliseconds(1200);
};

}  // namespace torchwick::engine
