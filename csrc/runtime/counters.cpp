#include "runtime/counters.h"

namespace torchwick::runtime {
namespace {

thread_local int uncounted_depth = 0;

}  // namespace

Uncounted::Uncounted() { ++uncounted_depth; }

Uncounted::~Uncounted() { --uncounted_depth; }

bool Uncounted::is_active() { return uncounted_depth > 0; }

Counters& counters() {
  static Counters totals;
  static Counters ignored;
  return Uncounted::is_active() ? ignored : totals;
}

}  // namespace torchwick::runtime
