#include <dawn_extensions.h>

#ifndef _WIN32
#include <fcntl.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <memory>
#include <new>
#include <set>
#include <span>
#include <tuple>

#include "base/error.h"
#include "gpu/library.h"
#include "gpu/library_choice.h"
#include "gpu/shader_cache.h"

namespace torchwick::gpu {

#ifdef TORCHWICK_DAWN_VERSION
namespace {

WGPUDawnTogglesDescriptor toggles_of(std::span<const char* const> on, std::span<const char* const> off = {}) {
  return {{nullptr, WGPUSType_DawnTogglesDescriptor}, on.size(), on.data(), off.size(), off.data()};
}

// Dawn calls these from any thread, and cannot take an exception. It asks for a value's size, and then for its bytes.
size_t load_shader(size_t key_size, const char* key, size_t room, char* to, ShaderCache* cache,
                   void* /*unused*/) noexcept {
  const std::string value = cache->load({key, key_size});
  if (to != nullptr) value.copy(to, room);
  return value.size();
}

void store_shader(size_t key_size, const char* key, size_t size, const char* value, ShaderCache* cache,
                  void* /*unused*/) noexcept {
  cache->store({key, key_size}, {value, size});
}

// WGPUDawnCacheDeviceDescriptor, which the package's headers leave out. It holds for the version that we pin.
struct CacheHooks {
  static constexpr auto kType = static_cast<WGPUSType>(0x50007);

  template <auto Function>
  struct Hook {
    WGPUChainedStruct* next = nullptr;
    decltype(Function) function = Function;
    ShaderCache* cache;
    void* unused = nullptr;
  };

  explicit CacheHooks(ShaderCache& cache) : load{.cache = &cache}, store{.cache = &cache} {}

  WGPUChainedStruct chain{nullptr, kType};
  WGPUStringView isolation_key = view_of(TORCHWICK_DAWN_VERSION);
  Hook<&load_shader> load;
  Hook<&store_shader> store;
};

// Of a host pointer, and of its buffer's size: the largest page of any system.
constexpr int64_t kHostAlignment = 16 * kKiB;

void free_host_memory(void* memory) { ::operator delete (memory, std::align_val_t{kHostAlignment}); }

constexpr std::array kUnlocking = {"allow_unsafe_apis", "vulkan_enable_f16_on_nvidia", "use_vulkan_memory_model"};

// Dawn writes notes on its own limits straight to stderr while it starts. Its errors come through callbacks.
class SilencedStderr {
#ifndef _WIN32
 public:
  SilencedStderr() {
    const int nowhere = open("/dev/null", O_WRONLY);
    dup2(nowhere, STDERR_FILENO);
    close(nowhere);
  }
  SilencedStderr(const SilencedStderr&) = delete;
  SilencedStderr& operator=(const SilencedStderr&) = delete;
  ~SilencedStderr() {
    dup2(saved_, STDERR_FILENO);
    close(saved_);
  }

 private:
  int saved_ = dup(STDERR_FILENO);
#endif
};

std::optional<MatrixShape> usable_shape(const WGPUSubgroupMatrixConfig& config) {
  const auto fits = [](uint32_t size) { return size == 8 || size == 16; };
  const bool f32_operands = config.componentType == WGPUSubgroupMatrixComponentType_F32;
  const bool floats = f32_operands || config.componentType == WGPUSubgroupMatrixComponentType_F16;
  const bool f32_sums = config.resultComponentType == WGPUSubgroupMatrixComponentType_F32;
  if (!floats || !f32_sums || !fits(config.M) || !fits(config.N) || !fits(config.K)) return std::nullopt;
  return MatrixShape{.rows = static_cast<int>(config.M),
                     .columns = static_cast<int>(config.N),
                     .depth = static_cast<int>(config.K),
                     .f32_operands = f32_operands,
                     .subgroup_size = 0};
}

// f16 operands are the fastest, and then larger matrices.
int merit_of(const std::optional<MatrixShape>& shape) {
  return shape ? shape->rows * shape->columns * shape->depth * (shape->f32_operands ? 1 : 64) : 0;
}

LoadedFunctions functions_behind(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has no other type for it.
  const auto find = reinterpret_cast<decltype(&wgpuGetProcAddress)>(address);
  return {"wgpudawn", [find](const char* name) { return reinterpret_cast<void*>(find(view_of(name))); }};
}

class Dawn : public Library {
 public:
  Dawn(uintptr_t get_proc_address, const std::filesystem::path& cache)
      : Library(functions_behind(get_proc_address)),
        cache_(cache.empty() ? nullptr : std::make_unique<ShaderCache>(cache)) {
    [[maybe_unused]] const SilencedStderr silenced;
    auto toggles = toggles_of(kUnlocking);
    const WGPUInstanceFeatureName waiting = WGPUInstanceFeatureName_TimedWaitAny;
    const WGPUInstanceDescriptor descriptor{&toggles.chain, 1, &waiting, nullptr};
    instance_ = CreateInstance(&descriptor);
    if (instance_ == nullptr) fail("Dawn cannot be started");
  }

  // The C API does not list adapters. It offers the fastest and the most frugal.
  std::vector<WGPUAdapter> adapters() const override {
    [[maybe_unused]] const SilencedStderr silenced;
    std::vector<WGPUAdapter> handles;
    std::set<std::tuple<uint32_t, uint32_t, WGPUBackendType>> known;
    for (const WGPUPowerPreference power : {WGPUPowerPreference_HighPerformance, WGPUPowerPreference_LowPower}) {
      WGPUAdapter adapter = request_adapter(power);
      if (adapter == nullptr) break;
      WGPUAdapterInfo info{};
      AdapterGetInfo(adapter, &info);
      const bool computes = info.backendType != WGPUBackendType_Null;
      if (computes && known.emplace(info.vendorID, info.deviceID, info.backendType).second) handles.push_back(adapter);
      AdapterInfoFreeMembers(info);
    }
    return handles;
  }

  WGPUFeatureName subgroups() const override { return WGPUFeatureName_Subgroups; }

  WGPUFeatureName host_memory() const override { return WGPUFeatureName_HostMappedPointer; }

  // Dawn frees the memory once the GPU is done with the buffer.
  WGPUBuffer create_host_buffer(WGPUDevice device, WGPUBufferDescriptor descriptor) const override {
    descriptor.size = round_up(static_cast<int64_t>(descriptor.size), kHostAlignment);
    void* memory = ::operator new (descriptor.size, std::align_val_t{kHostAlignment}, std::nothrow);
    WGPUBufferHostMappedPointer host{{nullptr, WGPUSType_BufferHostMappedPointer}, memory, &free_host_memory, memory};
    descriptor.nextInChain = &host.chain;
    return memory == nullptr ? nullptr : DeviceCreateBuffer(device, &descriptor);
  }

  std::optional<MatrixShape> matrix_shape(WGPUAdapter adapter, int narrowest) const override {
    if (AdapterHasFeature(adapter, WGPUFeatureName_ChromiumExperimentalSubgroupMatrix) == 0 ||
        AdapterHasFeature(adapter, WGPUFeatureName_ShaderF16) == 0) {
      return std::nullopt;
    }
    WGPUAdapterPropertiesSubgroupMatrixConfigs offered{};
    offered.chain.sType = WGPUSType_AdapterPropertiesSubgroupMatrixConfigs;
    WGPUAdapterInfo info{};
    info.nextInChain = &offered.chain;
    AdapterGetInfo(adapter, &info);
    std::optional<MatrixShape> best;
    for (const WGPUSubgroupMatrixConfig& config : std::span(offered.configs, offered.configCount)) {
      if (const auto shape = usable_shape(config); merit_of(shape) > merit_of(best)) best = shape;
    }
    const bool varies = info.subgroupMinSize != info.subgroupMaxSize;
    const bool is_software = info.adapterType == WGPUAdapterType_CPU;
    AdapterPropertiesSubgroupMatrixConfigsFreeMembers(offered);
    AdapterInfoFreeMembers(info);
    // lavapipe's compiler crashes on matrices unless a subgroup has exactly a thread for each column.
    if (!best || (is_software && narrowest != best->columns)) return std::nullopt;

    // Where the size varies, Intel's matrices need a thread for each column, and AMD's and Apple's take 32.
    best->subgroup_size = varies ? std::max(narrowest, best->columns) : narrowest;
    best->sets_subgroup_size = varies && AdapterHasFeature(adapter, WGPUFeatureName_SubgroupSizeControl) != 0;
    return best->subgroup_size >= 8 && best->subgroup_size <= 32 ? best : std::nullopt;
  }

  void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor, const Capabilities& capabilities,
                      bool shader_checks, const WGPURequestDeviceCallbackInfo& callback) const override {
    std::vector<WGPUFeatureName> features(descriptor.requiredFeatures,
                                          descriptor.requiredFeatures + descriptor.requiredFeatureCount);
    // Handles are released by whichever thread drops them.
    features.push_back(WGPUFeatureName_ImplicitDeviceSynchronization);
    if (capabilities.matrices) {
      features.insert(features.end(), {WGPUFeatureName_ShaderF16, WGPUFeatureName_ChromiumExperimentalSubgroupMatrix});
      if (capabilities.matrices->sets_subgroup_size) features.push_back(WGPUFeatureName_SubgroupSizeControl);
    }
    descriptor.requiredFeatureCount = features.size();
    descriptor.requiredFeatures = features.data();

    std::vector<const char*> on(kUnlocking.begin(), kUnlocking.end());
    on.push_back("disable_workgroup_init");
    if (!shader_checks) on.insert(on.end(), {"disable_robustness", "disable_polyfills_on_integer_div_and_mod"});
    const std::array off = {"timestamp_quantization"};
    auto toggles = toggles_of(on, off);
    descriptor.nextInChain = &toggles.chain;
    std::optional<CacheHooks> hooks;
    if (cache_) toggles.chain.next = &hooks.emplace(*cache_).chain;
    settle(AdapterRequestDevice(adapter, &descriptor, callback));
  }

  WGPUShaderModule compile(WGPUDevice device, std::string_view name, std::string_view source,
                           const Capabilities& capabilities, bool /*shader_checks*/) const override {
    // wgpu-native refuses this directive, so the shaders leave it out.
    const std::string whole =
        fmt::format("{}{}", capabilities.min_subgroup_size > 1 ? "enable subgroups; " : "", source);
    WGPUShaderSourceWGSL wgsl{{nullptr, WGPUSType_ShaderSourceWGSL}, view_of(whole)};
    const WGPUShaderModuleDescriptor shader{&wgsl.chain, view_of(name)};
    return DeviceCreateShaderModule(device, &shader);
  }

  void poll(WGPUDevice /*device*/) const override { InstanceProcessEvents(instance_); }

  void collect(WGPUDevice device) const override { DeviceTick(device); }

  void settle(WGPUFuture future) const override {
    WGPUFutureWaitInfo waiting{future, 0};
    InstanceWaitAny(instance_, 1, &waiting, UINT64_MAX);
  }

  double nanoseconds_a_tick(WGPUQueue /*queue*/) const override { return 1; }

 private:
  WGPUAdapter request_adapter(WGPUPowerPreference power) const {
    auto toggles = toggles_of(kUnlocking);
    WGPURequestAdapterOptions options{};
    options.nextInChain = &toggles.chain;
    options.powerPreference = power;
#ifdef _WIN32
    // Its default is Direct3D 12, whose compiler for subgroups and f16, DXC, is not in the package.
    options.backendType = WGPUBackendType_Vulkan;
#endif
    WGPUAdapter adapter = nullptr;
    WGPURequestAdapterCallbackInfo request{};
    request.mode = WGPUCallbackMode_AllowSpontaneous;
    request.userdata1 = static_cast<void*>(&adapter);
    request.callback = [](auto, WGPUAdapter found, auto, void* out, void*) { *static_cast<WGPUAdapter*>(out) = found; };
    settle(InstanceRequestAdapter(instance_, &options, request));
    return adapter;
  }

  TORCHWICK_FUNCTION(InstanceRequestAdapter)
  TORCHWICK_FUNCTION(InstanceWaitAny)
  TORCHWICK_FUNCTION(InstanceProcessEvents)
  TORCHWICK_FUNCTION(AdapterPropertiesSubgroupMatrixConfigsFreeMembers)
  TORCHWICK_FUNCTION(DeviceTick)

  WGPUInstance instance_ = nullptr;
  std::unique_ptr<ShaderCache> cache_;
};

}  // namespace

bool is_built_with_dawn() { return true; }

const Library* open_dawn(uintptr_t get_proc_address, const std::filesystem::path& shader_cache) {
  return new Dawn(get_proc_address, shader_cache);
}
#else
bool is_built_with_dawn() { return false; }

const Library* open_dawn(uintptr_t /*get_proc_address*/, const std::filesystem::path& /*shader_cache*/) {
  fail("torchwick was built without Dawn");
}
#endif

}  // namespace torchwick::gpu
