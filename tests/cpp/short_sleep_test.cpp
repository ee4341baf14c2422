#include "gpu/short_sleep.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace torchwick::gpu {
namespace {

TEST(ShortSleep, ItLastsItsTimeAndLessThanATickOfWindows) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  // Other programs can only lengthen a sleep, so the shortest counts.
  Clock::duration shortest = 1h;
  for (int round = 0; round < 50; ++round) {
    const Clock::time_point start = Clock::now();
    short_sleep(2ms);
    shortest = std::min(shortest, Clock::now() - start);
  }
  EXPECT_GT(shortest, 1ms);
  EXPECT_LT(shortest, 8ms);
}

}  // namespace
}  // namespace torchwick::gpu
