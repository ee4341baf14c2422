#pragma once

#include <optional>

#include "base/capabilities.h"

namespace torchwick::kernels {

// Kernel choices that follow from sizes. Forcing them lets a graph whose sizes vary build all its shaders at once;
// every choice is right for every size.
struct Variants {
  std::optional<bool> tiled_matmul;
  std::optional<bool> many_keys;
  std::optional<bool> split_keys;
};

// Between them, these hold every choice for a matmul and every one for an attention.
constexpr Variants kVariantsToCover[] = {{false, false, false}, {true, true, false}, {true, true, true}};

struct Target {
  Capabilities capabilities;
  Variants variants = {};
};

}  // namespace torchwick::kernels
