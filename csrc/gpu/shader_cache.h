#pragma once

#include <atomic>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/arithmetic.h"

namespace torchwick::gpu {

// Keeps what a library has compiled, in a file for each of its keys. Threads and processes may share the folder.
class ShaderCache {
 public:
  explicit ShaderCache(std::filesystem::path folder, int64_t most_bytes = 256 * kMiB)
      : folder_(std::move(folder)), most_bytes_(most_bytes), unchecked_bytes_(most_bytes) {}

  // Empty if it is missing or damaged.
  std::string load(std::string_view key) const;
  void store(std::string_view key, std::string_view value);

 private:
  std::filesystem::path file_for(std::string_view key) const;
  void make_room() const;

  std::filesystem::path folder_;
  int64_t most_bytes_;
  // Stored since the folder's size was last checked.
  std::atomic<int64_t> unchecked_bytes_;
};

}  // namespace torchwick::gpu
