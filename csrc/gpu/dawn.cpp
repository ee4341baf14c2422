#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <tuple>

#include "base/error.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

// The package ships no header, so Dawn's extensions are declared here. They hold for the version that we pin.
constexpr auto kTogglesType = static_cast<WGPUSType>(0x5000a);
constexpr auto kMatrixConfigsType = static_cast<WGPUSType>(0x5003b);
constexpr auto kImplicitSynchronization = static_cast<WGPUFeatureName>(0x50004);
constexpr auto kSubgroupMatrices = static_cast<WGPUFeatureName>(0x50034);

struct Toggles {
  Toggles(std::span<const char* const> on, std::span<const char* const> off)
      : on_count(on.size()), on(on.data()), off_count(off.size()), off(off.data()) {}

  WGPUChainedStruct chain{nullptr, kTogglesType};
  size_t on_count;
  const char* const* on;
  size_t off_count;
  const char* const* off;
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

class Dawn : public Library {
 public:
  Dawn() {
    Toggles toggles(kUnlocking, {});
    const WGPUInstanceFeatureName waiting = WGPUInstanceFeatureName_TimedWaitAny;
    const WGPUInstanceDescriptor descriptor{&toggles.chain, 1, &waiting, nullptr};
    instance_ = CreateInstance(&descriptor);
    if (instance_ == nullptr) fail("Dawn cannot be started; unset TORCHWICK_WEBGPU_LIBRARY");
  }

  // The C API does not list adapters. It offers the fastest and the most frugal.
  std::vector<WGPUAdapter> adapters() const override {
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

  int matrix_size(WGPUAdapter adapter) const override {
    if (AdapterHasFeature(adapter, kSubgroupMatrices) == 0 ||
        AdapterHasFeature(adapter, WGPUFeatureName_ShaderF16) == 0)
      return 0;
    MatrixConfigs offered;
    WGPUAdapterInfo info{};
    info.nextInChain = &offered.chain;
    AdapterGetInfo(adapter, &info);
    uint32_t size = 0;
    for (const MatrixConfig& config : std::span(offered.configs, offered.count)) {
      const bool square = config.rows == config.columns && config.rows == config.depth;
      // Kernels give each row of a matrix one or two of a subgroup's threads.
      const bool fits = (config.rows == 8 || config.rows == 16) && info.subgroupMinSize == info.subgroupMaxSize &&
                        (info.subgroupMinSize == config.rows || info.subgroupMinSize == 2 * config.rows);
      if (config.operands == Component::F16 && config.sums == Component::F32 && square && fits) {
        size = std::max(size, config.rows);
      }
    }
    free_configs_(offered);
    AdapterInfoFreeMembers(info);
    return static_cast<int>(size);
  }

  void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor, const Capabilities& capabilities,
                      bool shader_checks, const WGPURequestDeviceCallbackInfo& callback) const override {
    std::vector<WGPUFeatureName> features(descriptor.requiredFeatures,
                                          descriptor.requiredFeatures + descriptor.requiredFeatureCount);
    // Handles are released by whichever thread drops them.
    features.push_back(kImplicitSynchronization);
    if (capabilities.matrix_size > 0) features.insert(features.end(), {WGPUFeatureName_ShaderF16, kSubgroupMatrices});
    descriptor.requiredFeatureCount = features.size();
    descriptor.requiredFeatures = features.data();

    std::vector<const char*> on(kUnlocking.begin(), kUnlocking.end());
    on.push_back("disable_workgroup_init");
    if (!shader_checks) on.insert(on.end(), {"disable_robustness", "disable_polyfills_on_integer_div_and_mod"});
    const std::array off = {"timestamp_quantization"};
    Toggles toggles(on, off);
    descriptor.nextInChain = &toggles.chain;
    settle(AdapterRequestDevice(adapter, &descriptor, callback));
  }

  WGPUShaderModule compile(WGPUDevice device, std::string_view name, std::string_view source,
                           const Capabilities& capabilities, bool /*shader_checks*/) const override {
    // Kernels branch on values that are the same for a workgroup, in ways that the analysis cannot prove.
    const std::string whole =
        fmt::format("enable chromium_disable_uniformity_analysis;{}{}\n{}",
                    capabilities.min_subgroup_size > 1 ? " enable subgroups;" : "",
                    capabilities.matrix_size > 0 ? " enable f16, chromium_experimental_subgroup_matrix;" : "", source);
    WGPUShaderSourceWGSL wgsl{{nullptr, WGPUSType_ShaderSourceWGSL}, view_of(whole)};
    const WGPUShaderModuleDescriptor shader{&wgsl.chain, view_of(name)};
    return DeviceCreateShaderModule(device, &shader);
  }

  uint64_t submit(WGPUQueue queue, WGPUCommandBuffer commands) const override {
    QueueSubmit(queue, 1, &commands);
    WGPUQueueWorkDoneCallbackInfo done{};
    done.mode = WGPUCallbackMode_AllowSpontaneous;
    done.callback = [](auto, auto, void*, void*) {};
    return QueueOnSubmittedWorkDone(queue, done).id;
  }

  void wait(WGPUDevice device, uint64_t submission, bool is_latest) const override {
    if (submission != 0) settle({submission});
    // These free what finished work held: its events, and its memory.
    InstanceProcessEvents(instance_);
    if (is_latest) tick_(device);
  }

  bool is_idle(WGPUDevice /*device*/, uint64_t latest) const override {
    return latest == 0 || ends_within({latest}, 0);
  }

  void settle(WGPUFuture future) const override { ends_within(future, UINT64_MAX); }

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

  bool ends_within(WGPUFuture future, uint64_t nanoseconds) const {
    WGPUFutureWaitInfo waiting{future, 0};
    InstanceWaitAny(instance_, 1, &waiting, nanoseconds);
    return waiting.completed != 0;
  }

  TORCHWICK_FUNCTION(InstanceRequestAdapter)
  TORCHWICK_FUNCTION(InstanceWaitAny)
  TORCHWICK_FUNCTION(InstanceProcessEvents)
  TORCHWICK_FUNCTION(QueueSubmit)
  TORCHWICK_FUNCTION(QueueOnSubmittedWorkDone)
  void (*free_configs_)(MatrixConfigs) =
      reinterpret_cast<decltype(free_configs_)>(find_function("wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers"));
  WGPUBool (*tick_)(WGPUDevice) = reinterpret_cast<decltype(tick_)>(find_function("wgpuDeviceTick"));

  WGPUInstance instance_ = nullptr;
};

}  // namespace

std::unique_ptr<const Library> open_dawn() { return std::make_unique<Dawn>(); }

}  // namespace torchwick::gpu
