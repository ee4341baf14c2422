#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/capabilities.h"
#include "kernels/profile.h"
#include "plan/plan.h"

namespace torchwick::kernels {

// Kernel choices that follow from sizes. Forcing them lets a graph whose sizes vary build all its shaders at once;
// every choice is right for every size.
struct Variants {
  // Matmuls and attentions with several rows choose as if they had this many.
  std::optional<int64_t> rows;
  std::optional<bool> large_maps;
  std::optional<bool> many_keys;
  std::optional<bool> split_keys;
};

// Plans that do the same work on the same arguments, and differ in their speed alone. An empty one is left out.
struct Trials {
  std::vector<int64_t> argument_bytes;
  std::vector<plan::Plan> plans;
};

// Kernels that give the same bits, so that autotuning may choose among them.
struct Candidates {
  // One word, which holds all that the times depend on.
  std::string name;
  size_t count;
  // Candidate 0 is then rarely far from the best, and stays unless another is clearly faster.
  bool has_good_default;
  std::function<Trials()> make_trials;
};

// Returns the number of the candidate to use.
using Autotuner = std::function<size_t(const Candidates&)>;

// What the caller of the compiler allows it.
struct Options {
  // The plan runs many times, so shaders may be made for its exact sizes, and not only for a class of them.
  bool exact_shapes = false;
  // Activations that meet quantised weights or keys may be rounded to 8 bits. This needs `exact_shapes`.
  bool rounds_activations = false;
  // No other count of tokens needs its shaders, whereas those of a prefill chunk are built ahead for all counts.
  bool has_one_size = false;
};

inline constexpr Options kPrefill{.exact_shapes = true, .rounds_activations = true};
inline constexpr Options kDecode{.exact_shapes = true, .rounds_activations = true, .has_one_size = true};

struct Target {
  Capabilities capabilities;
  Profile profile = profile_for(capabilities);
  Variants variants = {};
  Options options = {};
  // Without one, candidate 0 is used.
  Autotuner autotuner = {};

  size_t best_of(const Candidates& candidates) const { return autotuner ? autotuner(candidates) : 0; }
};

}  // namespace torchwick::kernels
