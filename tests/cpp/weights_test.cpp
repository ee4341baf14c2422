#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <fstream>
#include <numeric>

#include "error_text.h"
#include "test_folder.h"
#include "weights/floats.h"
#include "weights/loader.h"

namespace torchwick::weights {
namespace {

// Its bytes count up from `first`.
std::filesystem::path counting_file(const std::filesystem::path& path, char first) {
  std::string bytes(24, 0);
  std::iota(bytes.begin(), bytes.end(), first);
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

std::vector<uint8_t> read_all(const plan::Source& source, int64_t bytes) {
  const plan::Buffer weight{.type = {.bytes = bytes}, .source = source};
  Loader loader;
  const Read read = loader.reader_for(weight);
  std::vector<uint8_t> all(bytes);
  // In parts that start inside a piece.
  for (int64_t from = 0; from < bytes; from += 3)
    read(from, std::as_writable_bytes(std::span(all).subspan(from, std::min<int64_t>(3, bytes - from))));
  return all;
}

TEST(Weights, PiecesComeInTheirOrderFromSeveralFiles) {
  const std::filesystem::path folder = empty_folder();
  plan::Source source{.files = {counting_file(folder / "gates", 0), counting_file(folder / "ups", 100)},
                      .piece_bytes = 2,
                      .starts = {12, 4},
                      .axes = {{2, -4}, {2, plan::Source::kFileSpan}}};
  EXPECT_EQ(read_all(source, 16),
            (std::vector<uint8_t>{12, 13, 112, 113, 8, 9, 108, 109, 4, 5, 104, 105, 0, 1, 100, 101}));
  EXPECT_THROW(read_all(source, 18), Error);
  source.starts[0] = 23;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, kAwkwardName, error_text([&] { read_all(source, 16); }));
}

template <class To, class From>
To converted(ir::DType stored, ir::DType kept, From value) {
  To result{};
  convert_floats({.stored = stored, .kept = kept}, std::as_bytes(std::span(&value, 1)),
                 std::as_writable_bytes(std::span(&result, 1)));
  return result;
}

TEST(Weights, EveryNarrowFloatSurvivesF32AndATieGoesToTheEvenOne) {
  for (const auto& [dtype, infinity] : {std::pair(ir::DType::F16, 0x7c00), {ir::DType::BF16, 0x7f80}}) {
    const auto wide = [dtype = dtype](int bits) {
      return converted<float>(dtype, ir::DType::F32, static_cast<uint16_t>(bits));
    };
    const auto narrow = [dtype = dtype](float value) { return converted<uint16_t>(ir::DType::F32, dtype, value); };
    EXPECT_EQ(wide(infinity), INFINITY);
    EXPECT_TRUE(std::isnan(wide(narrow(NAN))));
    for (int bits = 0; bits <= infinity; ++bits) {
      ASSERT_EQ(narrow(-wide(bits)), bits | 0x8000);
      if (bits + 1 >= infinity) continue;
      ASSERT_EQ(narrow(std::midpoint(wide(bits), wide(bits + 1))), bits + bits % 2);
    }
  }
  EXPECT_EQ((converted<float, uint16_t>(ir::DType::F16, ir::DType::F32, 0x7bff)), 65504);
  EXPECT_EQ((converted<uint16_t>(ir::DType::F32, ir::DType::F16, 65520.0F)), 0x7c00);
}

}  // namespace
}  // namespace torchwick::weights
