#include "gpu/library_choice.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

LibraryFiles& library_files() {
  static LibraryFiles files;
  return files;
}

LibraryChoice choice_of(const std::string& name, std::string reason) {
  const Library* library = name == "dawn" ? open_dawn(library_files().dawn, library_files().shader_cache)
                                          : open_wgpu_native(library_files().wgpu);
  return {.name = name, .reason = std::move(reason), .library = library, .adapters = list_adapters(*library)};
}

// Throws the reason for keeping wgpu-native. Its list stays, so that TORCHWICK_ADAPTER's numbers do.
LibraryChoice dawn_in_place_of(const LibraryChoice& usual) {
  const Settings& settings = Settings::of_process();
  if (library_files().dawn.empty()) fail("Dawn, which reaches tensor cores, is not installed");
  if (settings.kernels.core_limits || settings.kernels.safe_matrices) fail("the settings turn tensor cores off");
  const std::vector<Adapter> wanted = choose_adapters(usual.adapters, settings.adapter);
  const bool runs_gpu_kernels = !settings.kernels.profile.empty() && settings.kernels.profile != "software";
  if (wanted[0].capabilities.kind == AdapterKind::Software && !runs_gpu_kernels) fail("there is no GPU");

  LibraryChoice dawn = choice_of("dawn", fmt::format("it reaches the tensor cores of \"{}\"", wanted[0].name));
  const std::vector<Adapter> offered = std::exchange(dawn.adapters, usual.adapters);
  for (const Adapter& adapter : wanted) {
    const auto is_twin = [&](const Adapter& other) {
      return other.model == adapter.model && other.backend == adapter.backend;
    };
    const auto found = std::ranges::find_if(offered, is_twin);
    if (found == offered.end()) fail("Dawn does not offer \"{}\"", adapter.name);
    if (std::ranges::count_if(usual.adapters, is_twin) > 1) fail("Dawn cannot tell several \"{}\" apart", adapter.name);
    if (std::ranges::count_if(wanted, is_twin) > 1) fail("Dawn cannot open \"{}\" twice", adapter.name);
    if (&adapter == wanted.data() && !found->capabilities.matrices) {
      fail("Dawn finds no tensor cores on \"{}\"", adapter.name);
    }
    Adapter& entry = *std::ranges::find_if(dawn.adapters, is_twin);
    entry = *found;
    entry.name = adapter.name;
  }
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
