#include "ir/layout.h"

#include <algorithm>
#include <utility>

namespace torchwick::ir {

Layout::Layout(std::vector<Axis> axes, int64_t offset) : axes_(std::move(axes)), offset_(offset) {
  size_t kept = 0;
  for (const Axis axis : axes_) {
    if (axis.size == 1) continue;
    if (kept > 0 && axes_[kept - 1].stride == axis.size * axis.stride) {
      axes_[kept - 1] = {axes_[kept - 1].size * axis.size, axis.stride};
    } else {
      axes_[kept++] = axis;
    }
  }
  axes_.resize(kept);
}

Layout Layout::strided(std::span<const int64_t> sizes, std::span<const int64_t> strides, int64_t offset) {
  std::vector<Axis> axes(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) axes[i] = {sizes[i], strides[i]};
  return Layout(std::move(axes), offset);
}

int64_t Layout::count() const {
  int64_t count = 1;
  for (const Axis& axis : axes_) count *= axis.size;
  return count;
}

int64_t Layout::last_position() const {
  int64_t position = offset_;
  for (const Axis& axis : axes_) position += (axis.size - 1) * axis.stride;
  return position;
}

// Our positions are numbers whose digits are the coordinates of `next`. Strides can express the pair as long as each
// of our axes moves one digit only, and no digit ever carries.
std::optional<Layout> Layout::then(const Layout& next) const {
  const std::vector<Axis>& digits = next.axes_;
  if (digits.empty()) return Layout({{count(), 0}}, next.offset_);

  std::vector<int64_t> place(digits.size());
  std::vector<int64_t> highest(digits.size());
  int64_t offset = next.offset_;
  int64_t value = 1;
  for (size_t d = digits.size(); d-- > 0; value *= digits[d].size) {
    place[d] = value;
    highest[d] = offset_ / value % digits[d].size;
    offset += highest[d] * digits[d].stride;
  }

  std::vector<Axis> innermost_first;
  for (size_t a = axes_.size(); a-- > 0;) {
    Axis rest = axes_[a];
    while (rest.size > 1 && rest.stride != 0) {
      size_t d = 0;
      while (place[d] > rest.stride) ++d;
      if (rest.stride % place[d] != 0) return std::nullopt;
      const int64_t step = rest.stride / place[d];
      int64_t size = rest.size;
      if (step * (size - 1) >= digits[d].size) {
        size = digits[d].size / step;
        if (size < 2 || digits[d].size % step != 0 || rest.size % size != 0) return std::nullopt;
      }
      highest[d] += step * (size - 1);
      if (highest[d] >= digits[d].size) return std::nullopt;
      innermost_first.push_back({size, step * digits[d].stride});
      rest = {rest.size / size, rest.stride * size};
    }
    innermost_first.push_back(rest);
  }
  std::reverse(innermost_first.begin(), innermost_first.end());
  return Layout(std::move(innermost_first), offset);
}

std::optional<Layout> Layout::inverse() const {
  if (offset_ != 0) return std::nullopt;
  std::vector<Axis> inverted(axes_.size());
  int64_t next_stride = 1;
  for (size_t slot = axes_.size(); slot-- > 0;) {
    int64_t place = 1;
    size_t a = axes_.size();
    while (a > 0 && axes_[a - 1].stride != next_stride) place *= axes_[--a].size;
    if (a == 0) return std::nullopt;
    inverted[slot] = {axes_[a - 1].size, place};
    next_stride *= axes_[a - 1].size;
  }
  return Layout(std::move(inverted));
}

IndexMap chain(const IndexMap& first, const IndexMap& second) {
  IndexMap joined = first;
  for (Layout layout : second) {
    while (!joined.empty()) {
      std::optional<Layout> merged = joined.back().then(layout);
      if (!merged) break;
      layout = std::move(*merged);
      joined.pop_back();
    }
    joined.push_back(std::move(layout));
  }
  return joined;
}

int64_t position_of(int64_t element, const IndexMap& index) {
  for (const Layout& layout : index) {
    int64_t position = layout.offset();
    for (auto axis = layout.axes().rbegin(); axis != layout.axes().rend(); ++axis) {
      position += element % axis->size * axis->stride;
      element /= axis->size;
    }
    element = position;
  }
  return element;
}

Layout narrowing(int64_t outer, int64_t size, int64_t inner, int64_t start, int64_t length) {
  return Layout({{outer, size * inner}, {length, inner}, {inner, 1}}, start * inner);
}

Layout repeating(int64_t outer, int64_t size, int64_t inner) { return Layout({{outer, inner}, {size, 0}, {inner, 1}}); }

}  // namespace torchwick::ir
