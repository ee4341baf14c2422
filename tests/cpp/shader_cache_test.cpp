#include "gpu/shader_cache.h"

#include <gtest/gtest.h>

#include <fstream>

#include "test_folder.h"

namespace torchwick::gpu {
namespace {

namespace fs = std::filesystem;

TEST(ShaderCache, AnotherProcessGetsAValueUnlessItIsDamaged) {
  const fs::path folder = empty_folder();
  ShaderCache(folder).store("key", "a value");
  const ShaderCache other(folder);
  EXPECT_EQ(other.load("key"), "a value");
  EXPECT_EQ(other.load("ke"), "");
  const fs::path file = *fs::directory_iterator(folder);
  for (uintmax_t size = fs::file_size(file); size-- > 0;) {
    fs::resize_file(file, size);
    ASSERT_EQ(other.load("key"), "") << size;
  }
}

TEST(ShaderCache, ItStaysWithinItsSizeAndLeavesOtherFilesAlone) {
  const fs::path folder = empty_folder();
  ShaderCache cache(folder, 4000);
  std::ofstream(folder / "notes") << "mine";
  for (int number = 0; number < 100; ++number) {
    cache.store(std::to_string(number), std::string(180, 'x'));
    ASSERT_LE(std::distance(fs::directory_iterator(folder), {}), 1 + 4000 / 197);
  }
  EXPECT_TRUE(fs::exists(folder / "notes"));
}

}  // namespace
}  // namespace torchwick::gpu
