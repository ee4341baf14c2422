#include "gpu/library_choice.h"

#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "gpu/adapter_match.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

LibraryFiles& library_files() {
  static LibraryFiles files;
  return files;
}

LibraryChoice choice_of(const std::string& name, std::string reason) {
  const Library* library = name == "dawn" ? open_dawn(library_files().dawn.address, library_files().shader_cache)
                                          : open_wgpu_native(library_files().wgpu);
  return {.name = name, .reason = std::move(reason), .library = library, .adapters = list_adapters(*library)};
}

// Throws the reason for keeping wgpu-native.
LibraryChoice dawn_in_place_of(const LibraryChoice& usual) {
  const Settings& settings = Settings::of_process();
  const LoadedDawn& loaded = library_files().dawn;
  if (loaded.address == 0) fail("Dawn, which reaches tensor cores, {}", loaded.why_absent);
  if (settings.kernels.core_limits || settings.kernels.safe_matrices) fail("the settings turn tensor cores off");
  const Adapter first = choose_adapters(usual.adapters, settings.adapter)[0];
  const bool runs_gpu_kernels = !settings.kernels.profile.empty() && settings.kernels.profile != "software";
  if (first.capabilities.kind == AdapterKind::Software && !runs_gpu_kernels) fail("there is no GPU");

  LibraryChoice dawn = choice_of("dawn", fmt::format("it reaches the tensor cores of \"{}\"", first.name));
  dawn.adapters = with_dawns_adapters(usual.adapters, dawn.adapters, settings.adapter);
  return dawn;
}

LibraryChoice choose() {
  const std::string& asked_for = library_files().asked_for;
  if (!asked_for.empty()) return choice_of(asked_for, "TORCHWICK_WEBGPU_LIBRARY names it");
  LibraryChoice usual = choice_of("wgpu", "");
  try {
    return dawn_in_place_of(usual);
  } catch (const Error& reason) {
    usual.reason = reason.what();
    return usual;
  }
}

}  // namespace

void set_library_files(LibraryFiles files) { library_files() = std::move(files); }

const LibraryChoice& library_choice() {
  static const auto* choice = new LibraryChoice(choose());
  return *choice;
}

const Library& wgpu() { return *library_choice().library; }

}  // namespace torchwick::gpu
