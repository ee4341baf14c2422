#include "base/files.h"

#include <fmt/format.h>

#include <fstream>
#include <random>

namespace torchwick {

void try_to_replace(const std::filesystem::path& file, std::string_view contents) {
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  std::filesystem::path draft = file;
  draft += fmt::format(".{:x}", std::random_device()());
  const bool is_whole = !(std::ofstream(draft, std::ios::binary) << contents << std::flush).fail();
  if (is_whole) std::filesystem::rename(draft, file, ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace torchwick
