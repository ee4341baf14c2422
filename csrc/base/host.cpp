#include "base/host.h"

#include <fmt/format.h>

namespace torchwick {

Host& host() {
  static Host hooks{.notify = [](const std::string& line) { fmt::print(stderr, "{}\n", line); }};
  return hooks;
}

}  // namespace torchwick
