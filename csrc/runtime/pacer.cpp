#include "runtime/pacer.h"

#include <algorithm>

namespace torchwick::runtime {
namespace {

// A short submission says little about a much longer one.
constexpr int kMostGrowth = 8;
// Clocks and other programs' loads change, so timing never stops for good.
constexpr int64_t kSubmissionsBetweenTimings = 32;

}  // namespace

Pacer::Pacer(AdapterKind kind) : slowest_(kind == AdapterKind::Software ? 1e9 : 5e10), speed_(slowest_) {}

bool Pacer::wants_timing(int64_t work) { return work >= budget() / kMostGrowth && untimed_left_-- <= 0; }

void Pacer::note(int64_t work, double seconds) {
  const double measured = static_cast<double>(work) / seconds;
  const bool has_settled = measured < 2 * speed_;
  speed_ = std::clamp(measured, slowest_, kMostGrowth * speed_);
  untimed_left_ = has_settled ? kSubmissionsBetweenTimings : 0;
}

void Pacer::pretend_speed(double work_a_second) {
  speed_ = work_a_second > 0 ? work_a_second : slowest_;
  untimed_left_ = work_a_second > 0 ? INT64_MAX : 0;
}

}  // namespace torchwick::runtime
