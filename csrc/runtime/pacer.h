#pragma once

#include <cstdint>

#include "base/capabilities.h"

namespace torchwick::runtime {

// Says how much work one submission may hold. Watchdogs reset a GPU that spends about 2 seconds on one, and the display
// stands still until it ends. It starts from a speed that any such adapter has, and learns from timed submissions.
class Pacer {
 public:
  static constexpr double kSecondsASubmission = 0.1;

  explicit Pacer(AdapterKind kind);

  int64_t budget() const { return static_cast<int64_t>(speed_ * kSecondsASubmission); }
  // Whether to time this submission, for which the host must wait.
  bool wants_timing(int64_t work);
  void note(int64_t work, double seconds);

  // For tests. Zero goes back to learning.
  void pretend_speed(double work_a_second);

 private:
  double slowest_;
  // In work a second.
  double speed_;
  int64_t untimed_left_ = 0;
};

}  // namespace torchwick::runtime
