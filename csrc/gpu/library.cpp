#include "gpu/library.h"

#include <fmt/std.h>

#include "base/error.h"
#include "gpu/shared_library.h"

namespace torchwick::gpu {

// fmt gives UTF-8. On Windows, `path.string()` throws for a letter that the code page lacks.
LoadedFile::LoadedFile(const std::filesystem::path& path)
    : path_(fmt::to_string(path)), handle_(open_shared_library(path)) {
  if (handle_ == nullptr) fail("the WebGPU library \"{}\" cannot be loaded; reinstall its package", path_);
}

void* LoadedFile::find_function(const char* name) const {
  void* function = find_symbol(handle_, name);
  if (function == nullptr) fail("the WebGPU library \"{}\" lacks {}; reinstall its package", path_, name);
  return function;
}

}  // namespace torchwick::gpu
