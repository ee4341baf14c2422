#include "gpu/library.h"

#include "base/error.h"
#include "gpu/adapter.h"
#include "gpu/shared_library.h"

namespace torchwick::gpu {
namespace {

struct Choice {
  std::string name;
  std::filesystem::path path;
};

Choice& choice() {
  static Choice chosen;
  return chosen;
}

}  // namespace

void set_library(std::string name, std::filesystem::path path) { choice() = {std::move(name), std::move(path)}; }

void* find_function(const char* name) {
  static void* const library = choice().path.empty() ? nullptr : open_shared_library(choice().path);
  if (library == nullptr)
    fail("the WebGPU library \"{}\" cannot be loaded; reinstall its package", choice().path.string());
  void* function = find_symbol(library, name);
  if (function == nullptr)
    fail("the WebGPU library \"{}\" lacks {}; reinstall its package", choice().path.string(), name);
  return function;
}

// Never destroyed: handles are released until the process ends.
const Library& wgpu() {
  static const Library* const library = (choice().name == "dawn" ? open_dawn() : open_wgpu_native()).release();
  return *library;
}

}  // namespace torchwick::gpu
