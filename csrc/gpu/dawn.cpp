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
#include "gpu/shader_cache.h"

namespace torchwick::gpu {
namespace {

// The package ships no header, so Dawn's extensions are declared here. They hold for the version that we pin.
constexpr auto kCacheType = static_cast<WGPUSType>(0x50007);
constexpr auto kTogglesType = static_cast<WGPUSType>(0x5000a);
constexpr auto kHostPointerType = static_cast<WGPUSType>(0x50012);
constexpr auto kMatrixConfigsType = static_cast<WGPUSType>(0x5003b);
constexpr auto kImplicitSynchronization = static_cast<WGPUFeatureName>(0x50004);
constexpr auto kHostPointers = static_cast<WGPUFeatureName>(0x5000f);
constexpr auto kSubgroupMatrices = static_cast<WGPUFeatureName>(0x50034);
constexpr auto kSubgroupSizeControl = static_cast<WGPUFeatureName>(0x17);

struct Toggles {
  Toggles(std::span<const char* const> on, std::span<const char* const> off)
      : on_count(on.size()), on(on.data()), off_count(off.size()), off(off.data()) {}

  WGPUChainedStruct chain{nullptr, kTogglesType};
  size_t on_count;
  const char* const* on;
  size_t off_count;
  const char* const* off;
};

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

struct CacheHooks {
  template <auto Function>
  struct Hook {
    WGPUChainedStruct* next = nullptr;
    decltype(Function) function = Function;
    ShaderCache* cache;
    void* unused = nullptr;
  };

  CacheHooks(std::string_view build, ShaderCache& cache)
      : isolation_key(view_of(build)), load{.cache = &cache}, store{.cache = &cache} {}

  WGPUChainedStruct chain{nullptr, kCacheType};
  WGPUStringView isolation_key;
  Hook<&load_shader> load;
  Hook<&store_shader> store;
};

// Of a host pointer, and of its buffer's size: the largest page of any system.
constexpr int64_t kHostAlignment = 16 * kKiB;

struct HostPointer {
  explicit HostPointer(void* memory) : pointer(memory), disposed(memory) {}

  WGPUChainedStruct chain{nullptr, kHostPointerType};
  void* pointer;
  void (*dispose)(void*) = [](void* memory) { ::operator delete (memory, std::align_val_t{kHostAlignment}); };
  void* disposed;
};

enum class Component : uint32_t { F32 = 1, F16 = 2 };  // NOLINT(performance-enum-size): Dawn's layout.

struct MatrixConfig {
  Component operands;
  Component sums;
  uint32_t rows;
  uint32_t columns;
  uint32_t depth;
};

struct MatrixConfigs {
  WGPUChainedStruct chain{nullptr, kMatrixConfigsType};
  size_t count = 0;
  const MatrixConfig* configs = nullptr;
};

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

std::optional<MatrixShape> usable_shape(const MatrixConfig& config) {
  const auto fits = [](uint32_t size) { return size == 8 || size == 16; };
  const bool floats = config.operands == Component::F16 || config.operands == Component::F32;
  if (!floats || config.sums != Component::F32 || !fits(config.rows) || !fits(config.columns) || !fits(config.depth)) {
    return std::nullopt;
  }
  return MatrixShape{.rows = static_cast<int>(config.rows),
                     .columns = static_cast<int>(config.columns),
                     .depth = static_cast<int>(config.depth),
                     .f32_operands = config.operands == Component::F32,
                     .subgroup_size = 0};
}

// f16 operands are the fastest, and then larger matrices.
int merit_of(const std::optional<MatrixShape>& shape) {
  return shape ? shape->rows * shape->columns * shape->depth * (shape->f32_operands ? 1 : 64) : 0;
}

class Dawn : public Library {
 public:
  Dawn(const std::filesystem::path& path, const std::filesystem::path& cache)
      : Library(path),
        build_(std::to_string(std::filesystem::file_size(path))),
        cache_(cache.empty() ? nullptr : std::make_unique<ShaderCache>(cache)) {
    [[maybe_unused]] const SilencedStderr silenced;
    Toggles toggles(kUnlocking, {});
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

  WGPUFeatureName host_memory() const override { return kHostPointers; }

  // Dawn frees the memory once the GPU is done with the buffer.
  WGPUBuffer create_host_buffer(WGPUDevice device, WGPUBufferDescriptor descriptor) const override {
    descriptor.size = round_up(static_cast<int64_t>(descriptor.size), kHostAlignment);
    HostPointer host(::operator new (descriptor.size, std::align_val_t{kHostAlignment}, std::nothrow));
    descriptor.nextInChain = &host.chain;
    return host.pointer == nullptr ? nullptr : DeviceCreateBuffer(device, &descriptor);
  }

  std::optional<MatrixShape> matrix_shape(WGPUAdapter adapter, int narrowest) const override {
    if (AdapterHasFeature(adapter, kSubgroupMatrices) == 0 ||
        AdapterHasFeature(adapter, WGPUFeatureName_ShaderF16) == 0) {
      return std::nullopt;
    }
    MatrixConfigs offered;
    WGPUAdapterInfo info{};
    info.nextInChain = &offered.chain;
    AdapterGetInfo(adapter, &info);
    std::optional<MatrixShape> best;
    for (const MatrixConfig& config : std::span(offered.configs, offered.count)) {
      if (const auto shape = usable_shape(config); merit_of(shape) > merit_of(best)) best = shape;
    }
    const bool varies = info.subgroupMinSize != info.subgroupMaxSize;
    const bool is_software = info.adapterType == WGPUAdapterType_CPU;
    free_configs_(offered);
    AdapterInfoFreeMembers(info);
    // lavapipe's compiler crashes on matrices unless a subgroup has exactly a thread for each column.
    if (!best || (is_software && narrowest != best->columns)) return std::nullopt;

    // Where the size varies, Intel's matrices need a thread for each column, and AMD's and Apple's take 32.
    best->subgroup_size = varies ? std::max(narrowest, best->columns) : narrowest;
    best->sets_subgroup_size = varies && AdapterHasFeature(adapter, kSubgroupSizeControl) != 0;
    return best->subgroup_size >= 8 && best->subgroup_size <= 32 ? best : std::nullopt;
  }

  void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor, const Capabilities& capabilities,
                      bool shader_checks, const WGPURequestDeviceCallbackInfo& callback) const override {
    std::vector<WGPUFeatureName> features(descriptor.requiredFeatures,
                                          descriptor.requiredFeatures + descriptor.requiredFeatureCount);
    // Handles are released by whichever thread drops them.
    features.push_back(kImplicitSynchronization);
    if (capabilities.matrices) {
      features.insert(features.end(), {WGPUFeatureName_ShaderF16, kSubgroupMatrices});
      if (capabilities.matrices->sets_subgroup_size) features.push_back(kSubgroupSizeControl);
    }
    descriptor.requiredFeatureCount = features.size();
    descriptor.requiredFeatures = features.data();

    std::vector<const char*> on(kUnlocking.begin(), kUnlocking.end());
    on.push_back("disable_workgroup_init");
    if (!shader_checks) on.insert(on.end(), {"disable_robustness", "disable_polyfills_on_integer_div_and_mod"});
    const std::array off = {"timestamp_quantization"};
    Toggles toggles(on, off);
    descriptor.nextInChain = &toggles.chain;
    std::optional<CacheHooks> hooks;
    if (cache_) toggles.chain.next = &hooks.emplace(build_, *cache_).chain;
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

  void collect(WGPUDevice device) const override { tick_(device); }

  void settle(WGPUFuture future) const override {
    WGPUFutureWaitInfo waiting{future, 0};
    InstanceWaitAny(instance_, 1, &waiting, UINT64_MAX);
  }

  double nanoseconds_a_tick(WGPUQueue /*queue*/) const override { return 1; }

 private:
  WGPUAdapter request_adapter(WGPUPowerPreference power) const {
    Toggles toggles(kUnlocking, {});
    WGPURequestAdapterOptions options{};
    options.nextInChain = &toggles.chain;
    options.powerPreference = power;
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
  void (*free_configs_)(MatrixConfigs) =
      reinterpret_cast<decltype(free_configs_)>(find_function("wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers"));
  WGPUBool (*tick_)(WGPUDevice) = reinterpret_cast<decltype(tick_)>(find_function("wgpuDeviceTick"));

  WGPUInstance instance_ = nullptr;
  // The package's Dawn may not know its own version, so its size tells one from another.
  std::string build_;
  std::unique_ptr<ShaderCache> cache_;
};

}  // namespace

const Library* open_dawn(const std::filesystem::path& path, const std::filesystem::path& shader_cache) {
  return new Dawn(path, shader_cache);
}

}  // namespace torchwick::gpu
