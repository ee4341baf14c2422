#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "base/capabilities.h"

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

// The number of the tile that is best for `batch` products with outputs of this shape.
using TileChooser = std::function<size_t(int64_t batch, int64_t rows, int64_t columns)>;

struct Target {
  Capabilities capabilities;
  Variants variants = {};
  // Without one, the first tile is used.
  TileChooser choose_tile = {};
};

}  // namespace torchwick::kernels
