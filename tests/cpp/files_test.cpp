#include "base/files.h"

#include <gtest/gtest.h>

#include <fstream>

#include "error_text.h"
#include "test_folder.h"
#include "weights/mapped_file.h"

namespace torchwick {
namespace {

namespace fs = std::filesystem;
using weights::MappedFile;

std::string text_in(const MappedFile& file) {
  return {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()};
}

int64_t files_in(const fs::path& folder) { return std::distance(fs::directory_iterator(folder), {}); }

TEST(Files, ReplacingMakesTheFolderKeepsEveryByteAndLeavesNoDraft) {
  const fs::path file = empty_folder() / "new folder" / path_of_utf8(kAwkwardName);
  try_to_replace(file, "a longer text than the next");
  try_to_replace(file, "two\n\x1alines");
  EXPECT_EQ(text_in(MappedFile(file)), "two\n\x1alines");
  EXPECT_EQ(files_in(file.parent_path()), 1);
}

TEST(Files, AFolderInTheWayIsLeftAlone) {
  const fs::path folder = empty_folder();
  try_to_replace(folder / "taken" / "mine", "kept");
  try_to_replace(folder / "taken", "lost");
  EXPECT_EQ(text_in(MappedFile(folder / "taken" / "mine")), "kept");
  EXPECT_EQ(files_in(folder), 1);
}

// Windows refuses to replace it, and a cache can do without.
TEST(Files, AReaderKeepsTheOldTextAndNoDraftIsLeft) {
  const fs::path file = empty_folder() / "cache";
  try_to_replace(file, "old");
  std::ifstream reader(file);
  try_to_replace(file, "new");
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(reader), {}), "old");
  EXPECT_EQ(files_in(file.parent_path()), 1);
}

TEST(MappedFiles, OneMayBeMovedAsideAndKeepsItsBytes) {
  const fs::path file = empty_folder() / "model";
  try_to_replace(file, "old");
  const MappedFile mapped(file);
  fs::rename(file, file.parent_path() / "aside");
  try_to_replace(file, "new");
  EXPECT_EQ(text_in(mapped), "old");
  EXPECT_EQ(text_in(MappedFile(file)), "new");
}

TEST(MappedFiles, OneMayBeReplacedOnceItIsUnmapped) {
  const fs::path file = empty_folder() / "model";
  try_to_replace(file, "old");
  EXPECT_EQ(text_in(MappedFile(file)), "old");
  try_to_replace(file, "new");
  EXPECT_EQ(text_in(MappedFile(file)), "new");
}

TEST(MappedFiles, OneMayBeOpenForWritingElsewhere) {
  const fs::path file = empty_folder() / "model";
  std::ofstream writer(file);
  writer << "weights" << std::flush;
  EXPECT_EQ(text_in(MappedFile(file)), "weights");
}

TEST(MappedFiles, AMissingOrEmptyOneIsNamedInUtf8) {
  const fs::path file = empty_folder() / "model";
  EXPECT_PRED_FORMAT2(testing::IsSubstring, kAwkwardName, error_text([&] { return MappedFile(file); }));
  try_to_replace(file, "");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, kAwkwardName, error_text([&] { return MappedFile(file); }));
}

}  // namespace
}  // namespace torchwick
