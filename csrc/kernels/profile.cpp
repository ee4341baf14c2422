#include "kernels/profile.h"

#include <fmt/ranges.h>

#include <vector>

#include "base/error.h"

namespace torchwick::kernels {
namespace {

// clang-format off
constexpr Profile kProfiles[] = {
    // name        cooperate  own    busy   timed      sums    share  rows  unroll
    {"discrete",   true,      true,  65536, 16 * kMiB, 32, 8,  32,    8,    4},
    {"integrated", true,      false, 16384, 2 * kMiB,  32, 8,  32,    8,    4},
    {"narrow",     true,      true,  16384, 2 * kMiB,  8,  4,  16,    4,    2},
    {"software",   false,     false, 0,     0,         32, 4,  32,    8,    1},
};
// clang-format on

}  // namespace

const Profile& profile_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Profile& profile : kProfiles) {
    if (profile.name == name) return profile;
    names.push_back(profile.name);
  }
  fail("TORCHWICK_PROFILE is \"{}\"; it takes one of {}", name, fmt::join(names, ", "));
}

// GPUs with narrow subgroups, such as Intel's, also give a thread few registers. So may those that name no width.
const Profile& profile_for(const Capabilities& capabilities) {
  if (capabilities.kind == AdapterKind::Software) return profile_named("software");
  if (capabilities.min_subgroup_size < 32) return profile_named("narrow");
  return profile_named(capabilities.kind == AdapterKind::Discrete ? "discrete" : "integrated");
}

}  // namespace torchwick::kernels
