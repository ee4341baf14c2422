#include "gpu/memory_size.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <vector>

#include "gpu/library_choice.h"
#include "gpu/shared_library.h"

namespace torchwick::gpu {
namespace {

// The few Vulkan structures in use, so that building needs no Vulkan headers.
struct ApplicationInfo {
  uint32_t type = 0;
  const void* next = nullptr;
  const char* name = nullptr;
  uint32_t version = 0;
  const char* engine = nullptr;
  uint32_t engine_version = 0;
  uint32_t api_version = 1U << 22 | 1U << 12;
};

struct InstanceInfo {
  uint32_t type = 1;
  const void* next = nullptr;
  uint32_t flags = 0;
  const ApplicationInfo* application = nullptr;
  uint32_t layer_count = 0;
  const char* const* layers = nullptr;
  uint32_t extension_count = 0;
  const char* const* extensions = nullptr;
};

struct DeviceProperties {
  std::array<uint32_t, 5> versions_ids_and_type;
  std::array<char, 256> name;
  std::array<uint64_t, 128> room_for_the_rest;
};

struct Heap {
  uint64_t bytes;
  uint32_t flags;
};
constexpr uint32_t kDeviceLocal = 1;

// A driver without VK_EXT_memory_budget leaves it zero.
struct Budgets {
  uint32_t type = 1000237000;
  void* next = nullptr;
  std::array<uint64_t, 16> allowed{};
  std::array<uint64_t, 16> used{};
};

struct MemoryProperties {
  uint32_t type = 1000059006;
  Budgets* next = nullptr;
  uint32_t type_count = 0;
  std::array<std::array<uint32_t, 2>, 32> types{};
  uint32_t heap_count = 0;
  std::array<Heap, 16> heaps{};
};

#ifdef _WIN32
constexpr const char* kLoader = "vulkan-1.dll";
#else
constexpr const char* kLoader = "libvulkan.so.1";
#endif

template <class Function>
Function* vulkan(const char* name) {
  static void* const loader = open_shared_library(kLoader);
  return loader != nullptr ? reinterpret_cast<Function*>(find_symbol(loader, name)) : nullptr;
}

// Their instance lasts as long as the process.
std::vector<void*> list_physical_devices() {
  auto* create = vulkan<int32_t(const InstanceInfo*, const void*, void**)>("vkCreateInstance");
  const ApplicationInfo application;
  const InstanceInfo info{.application = &application};
  void* instance = nullptr;
  if (create == nullptr || create(&info, nullptr, &instance) != 0) return {};
  auto* enumerate = vulkan<int32_t(void*, uint32_t*, void**)>("vkEnumeratePhysicalDevices");
  uint32_t count = 0;
  enumerate(instance, &count, nullptr);
  std::vector<void*> devices(count);
  if (enumerate(instance, &count, devices.data()) != 0) devices.clear();
  return devices;
}

// Cards of one name are told apart by their order.
void* physical_device_of(const Adapter& adapter) {
  static const std::vector<void*> devices = list_physical_devices();
  int twins_before = 0;
  for (const Adapter& other : library_choice().adapters) {
    if (other.handle == adapter.handle) break;
    if (other.name == adapter.name && other.backend == adapter.backend) ++twins_before;
  }
  for (void* device : devices) {
    DeviceProperties properties{};
    vulkan<void(void*, DeviceProperties*)>("vkGetPhysicalDeviceProperties")(device, &properties);
    if (adapter.name == properties.name.data() && twins_before-- == 0) return device;
  }
  return nullptr;
}

std::optional<MemorySize> largest_heap(const Adapter& adapter) {
  auto* query = vulkan<void(void*, MemoryProperties*)>("vkGetPhysicalDeviceMemoryProperties2");
  void* device = query != nullptr ? physical_device_of(adapter) : nullptr;
  if (device == nullptr) return std::nullopt;
  Budgets budgets;
  MemoryProperties memory{.next = &budgets};
  query(device, &memory);

  const auto local_bytes = [](const Heap& heap) { return (heap.flags & kDeviceLocal) != 0 ? heap.bytes : 0; };
  const auto heap = std::ranges::max_element(memory.heaps, {}, local_bytes) - memory.heaps.begin();
  const uint64_t total = memory.heaps[heap].bytes;
  const uint64_t allowed = budgets.allowed[heap] > 0 ? budgets.allowed[heap] : total;
  return MemorySize{.free = static_cast<int64_t>(allowed - std::min(budgets.used[heap], allowed)),
                    .total = static_cast<int64_t>(total)};
}

int64_t system_memory_bytes() {
#ifdef _WIN32
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof(status);
  GlobalMemoryStatusEx(&status);
  return static_cast<int64_t>(status.ullTotalPhys);
#else
  return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
#endif
}

}  // namespace

std::optional<MemorySize> memory_size(const Adapter& adapter) {
  if (const std::optional<MemorySize> heap = largest_heap(adapter)) return heap;
  if (adapter.capabilities.kind == AdapterKind::Discrete) return std::nullopt;
  // The rest is left to the system and to other programs.
  const int64_t share = system_memory_bytes() / 3 * 2;
  return MemorySize{.free = share, .total = share};
}

}  // namespace torchwick::gpu
