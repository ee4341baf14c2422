#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace torchwick::runtime {

// Totals for the process, over all devices.
struct Counters {
  using Counter = std::atomic<int64_t>;

  Counter dispatches;
  Counter submits;
  Counter readbacks;
  Counter bytes_uploaded;
  Counter bytes_downloaded;
  Counter cpu_fallbacks;
  Counter shaders_compiled;
  Counter plans_compiled;
  Counter drafts_checked;
  Counter drafts_accepted;
  // Dispatches that were encoded before they were asked for, and bind groups made. Only tests read these two.
  Counter encoded_ahead;
  Counter bind_groups_made;

  std::vector<std::pair<std::string_view, Counter*>> by_name() {
    return {{"dispatches", &dispatches},
            {"submits", &submits},
            {"readbacks", &readbacks},
            {"bytes_uploaded", &bytes_uploaded},
            {"bytes_downloaded", &bytes_downloaded},
            {"cpu_fallbacks", &cpu_fallbacks},
            {"shaders_compiled", &shaders_compiled},
            {"plans_compiled", &plans_compiled},
            {"drafts_checked", &drafts_checked},
            {"drafts_accepted", &drafts_accepted}};
  }
};

// While one lives, this thread's work is not counted as the user's.
class Uncounted {
 public:
  Uncounted();
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted();

  static bool is_active();
};

Counters& counters();

}  // namespace torchwick::runtime
