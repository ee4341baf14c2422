#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace torchwick::runtime {

// Times are nanoseconds of the system clock.
struct TimedKernel {
  std::string name;
  int64_t start;
  int64_t end;
  uint64_t cause;
};

// Collects the kernels of all devices for a profiler. While it records, every plan is timed and waited for.
class Timeline {
 public:
  // The profiler's numbers for the ops that this thread is in.
  static std::vector<uint64_t>& causes();

  bool records() const { return records_; }
  void start() { records_ = true; }

  void add(std::string name, int64_t start, int64_t end) {
    const std::lock_guard lock(mutex_);
    if (records_) kernels_.push_back({std::move(name), start, end, causes().empty() ? 0 : causes().back()});
  }

  std::vector<TimedKernel> stop() {
    const std::lock_guard lock(mutex_);
    records_ = false;
    return std::exchange(kernels_, {});
  }

 private:
  std::atomic<bool> records_ = false;
  std::mutex mutex_;
  std::vector<TimedKernel> kernels_;
};

Timeline& timeline();

}  // namespace torchwick::runtime
