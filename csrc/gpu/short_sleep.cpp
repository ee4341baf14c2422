#include "gpu/short_sleep.h"

#ifdef _WIN32
#include <windows.h>
#endif

#include <memory>
#include <thread>

namespace torchwick::gpu {

void short_sleep(std::chrono::nanoseconds time) {
#ifdef _WIN32
  // Null before Windows 10's version 1803.
  thread_local const std::unique_ptr<void, decltype(&CloseHandle)> timer(
      CreateWaitableTimerExW(nullptr, nullptr, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS), CloseHandle);
  // In units of 100 ns. A negative time counts from now.
  const LARGE_INTEGER due{.QuadPart = -time.count() / 100};
  if (timer && SetWaitableTimer(timer.get(), &due, 0, nullptr, nullptr, FALSE) != 0) {
    WaitForSingleObject(timer.get(), INFINITE);
    return;
  }
#endif
  std::this_thread::sleep_for(time);
}

}  // namespace torchwick::gpu
