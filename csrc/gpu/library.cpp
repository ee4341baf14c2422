#include "gpu/library.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "base/error.h"
#include "gpu/adapter.h"

namespace torchwick::gpu {
namespace {

// Enum values move between patch releases, so only the version whose headers we were built with will do.
constexpr uint32_t kVersion = 0x1d000101;

std::filesystem::path& library_path() {
  static std::filesystem::path path;
  return path;
}

#ifdef _WIN32
void* open_library(const std::filesystem::path& path) { return LoadLibraryW(path.c_str()); }
void* find_symbol(void* library, const char* name) { return GetProcAddress(static_cast<HMODULE>(library), name); }
#else
void* open_library(const std::filesystem::path& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

[[noreturn]] void refuse(std::string_view reason) {
  fail("the WebGPU library \"{}\" {}; run: pip install wgpu==0.32.0", library_path().string(), reason);
}

Library load() {
  void* handle = library_path().empty() ? nullptr : open_library(library_path());
  if (handle == nullptr) refuse("cannot be loaded");
  Library library{};
  const auto resolve = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(find_symbol(handle, name));
    if (function == nullptr) refuse(fmt::format("lacks {}", name));
  };
#define TORCHWICK_RESOLVE(name) resolve(library.name, "wgpu" #name);
  TORCHWICK_WEBGPU_FUNCTIONS(TORCHWICK_RESOLVE)
#undef TORCHWICK_RESOLVE
  if (library.GetVersion() != kVersion) refuse("is not wgpu-native 29.0.1.1");
  return library;
}

}  // namespace

void set_library_path(std::filesystem::path path) { library_path() = std::move(path); }

const Library& wgpu() {
  static const Library library = load();
  return library;
}

}  // namespace torchwick::gpu
