#include "gpu/library.h"

#include <fmt/std.h>

#include "base/error.h"
#include "gpu/shared_library.h"

namespace torchwick::gpu {

void* LoadedFunctions::find_function(const char* name) const {
  void* function = find_(name);
  if (function == nullptr) fail("the WebGPU library \"{}\" lacks {}; reinstall its package", library_, name);
  return function;
}

LoadedFunctions functions_of_file(const std::filesystem::path& path) {
  // fmt gives UTF-8. On Windows, `path.string()` throws for a letter that the code page lacks.
  std::string library = fmt::to_string(path);
  void* handle = open_shared_library(path);
  if (handle == nullptr) fail("the WebGPU library \"{}\" cannot be loaded; reinstall its package", library);
  return {std::move(library), [handle](const char* name) { return find_symbol(handle, name); }};
}

}  // namespace torchwick::gpu
