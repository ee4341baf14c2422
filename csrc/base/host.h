#pragma once

#include <functional>
#include <mutex>
#include <string>

namespace torchwick {

// What the program around the core wants done while the core waits, or has something to say.
struct Host {
  // Throws to end a wait, as for Ctrl-C. It may take the host's own lock, such as Python's.
  void (*check_for_interrupt)() = [] {};
  // Calls `block` without that lock.
  void (*while_blocked)(const std::function<void()>& block) = [](const std::function<void()>& block) { block(); };
  // Takes a line for the user.
  void (*notify)(const std::string& line) = nullptr;
};

Host& host();

// For whatever is held during a wait. Its holder may want the host's lock, so no thread may queue for it with that.
class Mutex {
 public:
  void lock() {
    if (!inner_.try_lock()) host().while_blocked([this] { inner_.lock(); });
  }
  void unlock() { inner_.unlock(); }

 private:
  std::recursive_mutex inner_;
};

}  // namespace torchwick
