#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace torchwick::ir {

struct Axis {
  int64_t size;
  int64_t stride;

  bool operator==(const Axis&) const = default;
};

// Maps the numbers 0 to count - 1, read as row-major coordinates, to positions. Axes are merged wherever possible, so
// two layouts are equal exactly when they map alike.
class Layout {
 public:
  explicit Layout(std::vector<Axis> axes, int64_t offset = 0);

  static Layout strided(std::span<const int64_t> sizes, std::span<const int64_t> strides, int64_t offset = 0);
  static Layout contiguous(int64_t count, int64_t offset = 0) { return Layout({{count, 1}}, offset); }

  const std::vector<Axis>& axes() const { return axes_; }
  int64_t offset() const { return offset_; }
  int64_t count() const;
  int64_t last_position() const;
  bool is_contiguous() const { return axes_.empty() || (axes_.size() == 1 && axes_[0].stride == 1); }
  bool is_identity() const { return offset_ == 0 && is_contiguous(); }

  // This layout followed by `next`, if strides can express that.
  std::optional<Layout> then(const Layout& next) const;
  // Exists when the layout only permutes 0 to count - 1.
  std::optional<Layout> inverse() const;

  bool operator==(const Layout&) const = default;

 private:
  std::vector<Axis> axes_;
  int64_t offset_;
};

// Layouts applied from first to last. One is the rule; more stand for a reshape that strides cannot express.
using IndexMap = std::vector<Layout>;

IndexMap chain(const IndexMap& first, const IndexMap& second);
int64_t position_of(int64_t element, const IndexMap& index);

// Sees `outer * size * inner` numbers as three axes, and keeps `length` steps of the middle one.
Layout narrowing(int64_t outer, int64_t size, int64_t inner, int64_t start, int64_t length);
// The opposite: each of `outer * inner` numbers is seen `size` times along a new middle axis.
Layout repeating(int64_t outer, int64_t size, int64_t inner);

}  // namespace torchwick::ir
