#include "runtime/timeline.h"

namespace torchwick::runtime {

std::vector<uint64_t>& Timeline::causes() {
  thread_local std::vector<uint64_t> open;
  return open;
}

Timeline& timeline() {
  static auto* instance = new Timeline;
  return *instance;
}

}  // namespace torchwick::runtime
