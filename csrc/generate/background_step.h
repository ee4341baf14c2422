#pragma once

#include <future>

#include "generate/session.h"

namespace torchwick::generate {

// Queues a step on a thread of its own, and then waits there for the steps before it.
//
// Encoding a large batch's commands takes about as long as a scheduler's own work on it, and as the GPU's. This lets
// the three overlap. Nothing else may use the session until `wait` has returned.
class BackgroundStep {
 public:
  BackgroundStep(Session& session, Batch batch)
      : number_(std::async(std::launch::async, [&session, batch = std::move(batch)] {
          session.forward(batch);
          const int64_t number = session.sample();
          session.wait_for(number - 1);
          return number;
        })) {}

  // Returns the step's number, or throws what it threw.
  int64_t wait() const { return number_.get(); }

 private:
  std::shared_future<int64_t> number_;
};

}  // namespace torchwick::generate
