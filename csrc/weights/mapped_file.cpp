#include "weights/mapped_file.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <fmt/std.h>

#include "base/error.h"

namespace torchwick::weights {
namespace {

// Each gives null on failure. A mapping outlives its handles.
#ifdef _WIN32
void* map(const std::filesystem::path& path, size_t size) {
  // As on other systems, the file may be open for writing elsewhere, and may be renamed while it is mapped.
  constexpr DWORD kSharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  HANDLE file = CreateFileW(path.c_str(), GENERIC_READ, kSharing, nullptr, OPEN_EXISTING, 0, nullptr);
  if (file == INVALID_HANDLE_VALUE) return nullptr;
  HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
  CloseHandle(file);
  if (mapping == nullptr) return nullptr;
  void* start = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size);
  CloseHandle(mapping);
  return start;
}

void unmap(void* start, size_t /*size*/) { UnmapViewOfFile(start); }
#else
void* map(const std::filesystem::path& path, size_t size) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return nullptr;
  void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  close(file);
  return start == MAP_FAILED ? nullptr : start;
}

void unmap(void* start, size_t size) { munmap(start, size); }
#endif

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // On Windows, the standard library's own exception cannot name every path.
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory) fail("cannot read {}: there is no such file", path);
  if (!error) start_ = map(path, size_);
  if (start_ == nullptr) fail("cannot read {}", path);
}

MappedFile::~MappedFile() { unmap(start_, size_); }

}  // namespace torchwick::weights
