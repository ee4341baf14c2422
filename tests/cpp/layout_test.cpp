#include "ir/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace torchwick::ir {
namespace {

// Any strides over random sizes, kept inside `limit` positions.
Layout random_layout(std::mt19937& random, int64_t limit) {
  std::vector<Axis> axes;
  auto offset = static_cast<int64_t>(random() % 2 * random() % limit);
  int64_t last = offset;
  for (int tries = 0; tries < 4; ++tries) {
    const Axis axis{static_cast<int64_t>(random() % 6 + 1), static_cast<int64_t>(random() % 13)};
    if (last + (axis.size - 1) * axis.stride >= limit) continue;
    last += (axis.size - 1) * axis.stride;
    axes.push_back(axis);
  }
  return Layout(axes, offset);
}

TEST(Layout, MergesAxesThatFollowOneAnother) {
  EXPECT_EQ(Layout({{2, 12}, {1, 99}, {3, 4}, {4, 1}}), Layout::contiguous(24));
  EXPECT_NE(Layout({{2, 13}, {12, 1}}), Layout::contiguous(24));
}

TEST(Layout, AChainMapsAsItsPartsDoInTurn) {
  std::mt19937 random(1);
  int merged = 0;
  for (int round = 0; round < 3000; ++round) {
    const Layout second = random_layout(random, 1000);
    const Layout first = random_layout(random, second.count());
    const IndexMap both = chain({first}, {second});
    merged += both.size() == 1 ? 1 : 0;
    for (int64_t i = 0; i < first.count(); ++i) {
      ASSERT_EQ(position_of(i, both), position_of(position_of(i, {first}), {second}));
    }
  }
  EXPECT_GT(merged, 500);
}

TEST(Layout, OnlyAPermutationHasAnInverse) {
  const Layout transposed({{3, 1}, {5, 12}, {4, 3}});
  const IndexMap undone = {transposed, transposed.inverse().value()};
  for (int64_t i = 0; i < transposed.count(); ++i) EXPECT_EQ(position_of(i, undone), i);
  EXPECT_FALSE(Layout({{3, 0}, {4, 1}}).inverse());
  EXPECT_FALSE(Layout({{4, 2}}).inverse());
}

}  // namespace
}  // namespace torchwick::ir
