#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace torchwick::weights {

// For reading. It may not be empty. While it is mapped, Windows lets the file be renamed, but not replaced.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(start_), size_}; }

 private:
  void* start_ = nullptr;
  size_t size_;
};

}  // namespace torchwick::weights
