#pragma once

#include <filesystem>
#include <string_view>

namespace torchwick {

// For caches. Other processes see the old file or the new one, and nothing happens where the folder cannot be written.
void try_to_replace(const std::filesystem::path& file, std::string_view contents);

}  // namespace torchwick
