#pragma once

#include <utility>

#include "base/error.h"
#include "runtime/counters.h"
#include "runtime/runtime.h"

namespace torchwick::runtime {

// Holds the device for one call.
class Runtime::Session {
 public:
  explicit Session(Runtime& runtime) : runtime_(runtime) {
    if (is_forked()) {
      fail(
          "the webgpu device cannot be used in a forked child of a process that opened it; "
          "use the \"spawn\" start method");
    }
    runtime_.device_.raise_if_lost();
    runtime_.mutex_.lock();
  }

  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    const uint64_t submissions = runtime_.queue_.submissions();
    counters().submits += static_cast<int64_t>(submissions - std::exchange(runtime_.submissions_counted_, submissions));
    runtime_.mutex_.unlock();
  }

 private:
  Runtime& runtime_;
};

}  // namespace torchwick::runtime
