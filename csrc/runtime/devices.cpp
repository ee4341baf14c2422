#include "runtime/devices.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/error.h"

namespace torchwick::runtime {
namespace {

std::array<std::atomic<Runtime*>, kMostDevices> runtimes;

const Settings& settings() { return Settings::of_process(); }

std::vector<Adapter> choose_devices() {
  std::vector<Adapter> adapters = choose_adapters(library_choice().adapters, settings().adapter);
  if (adapters.size() > kMostDevices) adapters.resize(kMostDevices);
  for (Adapter& adapter : adapters) adapter.capabilities = usable_capabilities(adapter, settings());
  return adapters;
}

}  // namespace

const std::vector<Adapter>& device_adapters() {
  static const std::vector<Adapter> adapters = choose_devices();
  return adapters;
}

int device_count() noexcept {
  try {
    return static_cast<int>(device_adapters().size());
  } catch (const std::exception&) {
    return 0;
  }
}

void check_device_index(int index) {
  const int64_t count = std::ssize(device_adapters());
  if (index < 0 || index >= count) fail("there is no device webgpu:{}; the last is webgpu:{}", index, count - 1);
}

std::vector<Runtime*> open_devices() {
  std::vector<Runtime*> open(runtimes.begin(), runtimes.end());
  std::erase(open, nullptr);
  return open;
}

Runtime* device_if_open(int index) { return index >= 0 && index < kMostDevices ? runtimes[index].load() : nullptr; }

Runtime& open_device(int index) {
  if (Runtime* open = device_if_open(index)) return *open;
  check_device_index(index);

  static Mutex mutex;
  const std::lock_guard lock(mutex);
  if (runtimes[index] == nullptr) {
    const Adapter& adapter = device_adapters()[index];
    if (adapter.capabilities.kind == AdapterKind::Software && settings().adapter.empty()) {
      host().notify(fmt::format("torchwick: no GPU was found, so webgpu runs slowly on the software adapter \"{}\"",
                                adapter.name));
    }
    runtimes[index] = new Runtime(adapter, settings());
  }
  return *runtimes[index];
}

gpu::MemorySize memory_size(int index) {
  check_device_index(index);
  const Adapter& adapter = device_adapters()[index];
  const int64_t limit = settings().memory_limit;
  const gpu::MemorySize driver = gpu::memory_size(adapter).value_or(gpu::MemorySize{.free = limit, .total = limit});
  if (driver.total == INT64_MAX) {
    fail("the driver of \"{}\" does not report its memory; set TORCHWICK_MEMORY_LIMIT to its size", adapter.name);
  }
  Runtime* open = device_if_open(index);
  const int64_t reserved = open != nullptr ? open->memory_use().reserved : 0;
  const int64_t total = std::min(driver.total, limit);
  return {.free = std::max<int64_t>(std::min(driver.free, total - reserved), 0), .total = total};
}

void after_fork() {
  if (!open_devices().empty()) Runtime::note_fork();
}

}  // namespace torchwick::runtime
