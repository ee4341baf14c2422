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
  // Products and attentions with several rows choose as if they had this many.
  std::optional<int64_t> rows;
  std::optional<bool> large_maps;
  std::optional<bool> many_keys;
  std::optional<bool> split_keys;
};

// Plans that do the same work on the same arguments, and differ in their speed alone. An empty one does not compete.
struct Trials {
  std::vector<int64_t> argument_bytes;
  std::vector<plan::Plan> plans;
};

// A choice among kernels that give the same bits, so that timing may make it.
struct Contest {
  // One word, which holds all that the times depend on.
  std::string name;
  size_t entries;
  // A close contest has an entry 0 that is rarely far from the best. It stays unless another is clearly faster.
  bool is_close;
  std::function<Trials()> make_trials;
};

using Judge = std::function<size_t(const Contest&)>;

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
  // Without one, entry 0 wins.
  Judge judge = {};

  size_t winner_of(const Contest& contest) const { return judge ? judge(contest) : 0; }
};

}  // namespace torchwick::kernels
