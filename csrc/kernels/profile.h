#pragma once

#include <cstdint>
#include <string_view>

#include "base/capabilities.h"

namespace torchwick::kernels {

// The choices that suit one kind of adapter. Every profile is right on every adapter.
struct Profile {
  std::string_view name;
  // Whether threads share a sum or a tile. A CPU runs them in turn, and gains nothing by that.
  bool threads_cooperate;
  // Whether the GPU may have memory of its own, and so reach the host's through a slow bus.
  bool has_own_memory;
  // About what the adapter needs to be busy. Smaller work is split further.
  int64_t busy_threads;
  // The outputs of the matmul on which tiles are timed. With none, nothing is timed.
  int64_t timed_outputs;

  // These bound the registers of a thread.
  // The sums that it keeps in a mat-vec of several rows, and of one quantised row.
  int matvec_sums;
  int strip_sums;
  // The floats of queries that it keeps in decode attention, and the queries that it takes otherwise.
  int64_t query_share;
  int64_t attention_rows;
  // The loads that it has in flight in the loops of attention.
  int64_t attention_unroll;
};

const Profile& profile_named(std::string_view name);
const Profile& profile_for(const Capabilities& capabilities);

}  // namespace torchwick::kernels
