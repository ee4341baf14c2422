#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>

namespace torchwick {

// In UTF-8. No code page of Windows has all of it, and its last letter takes two units of UTF-16.
constexpr const char* kAwkwardName = "Zoë Ж 权重 𠮷";

inline std::filesystem::path path_of_utf8(const std::string& text) { return std::u8string(text.begin(), text.end()); }

// It has that name in its path.
inline std::filesystem::path empty_folder(
    const char* name = testing::UnitTest::GetInstance()->current_test_info()->name()) {
  const std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / path_of_utf8(kAwkwardName) / name;
  std::filesystem::remove_all(folder);
  std::filesystem::create_directories(folder);
  return folder;
}

}  // namespace torchwick
