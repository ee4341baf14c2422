#include "gpu/shader_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <tuple>
#include <vector>

#include "base/files.h"

namespace torchwick::gpu {
namespace {

constexpr size_t kHashLetters = 16;
constexpr std::string_view kPrefix = "shader-";

std::string hash_of(std::string_view bytes) { return fmt::format("{:016x}", std::hash<std::string_view>()(bytes)); }

}  // namespace

std::filesystem::path ShaderCache::file_for(std::string_view key) const {
  return folder_ / (std::string(kPrefix) + hash_of(key));
}

// A file has its key, the value's hash, and the value. A driver may crash on a damaged one.
std::string ShaderCache::load(std::string_view key) const {
  std::ostringstream stream;
  stream << std::ifstream(file_for(key), std::ios::binary).rdbuf();
  const std::string contents = std::move(stream).str();
  if (!contents.starts_with(key) || contents.size() < key.size() + kHashLetters) return {};
  std::string value = contents.substr(key.size() + kHashLetters);
  return contents.substr(key.size(), kHashLetters) == hash_of(value) ? value : std::string();
}

void ShaderCache::store(std::string_view key, std::string_view value) {
  const std::string contents = fmt::format("{}{}{}", key, hash_of(value), value);
  try_to_replace(file_for(key), contents);
  unchecked_bytes_ += std::ssize(contents);
  if (unchecked_bytes_ < most_bytes_ / 4) return;
  unchecked_bytes_ = 0;
  make_room();
}

// The oldest go, so that a quarter is free.
void ShaderCache::make_room() const {
  namespace fs = std::filesystem;
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); file != fs::directory_iterator(); file.increment(error)) {
    const uintmax_t bytes = file->file_size(error);
    const bool is_ours = file->path().filename().native().starts_with(fs::path(kPrefix).native());
    if (!error && is_ours) files.emplace_back(file->last_write_time(error), bytes, file->path());
  }
  std::ranges::sort(files, std::greater());
  for (int64_t total = 0; const auto& [time, bytes, path] : files) {
    total += static_cast<int64_t>(bytes);
    if (total > most_bytes_ / 4 * 3) fs::remove(path, error);
  }
}

}  // namespace torchwick::gpu
