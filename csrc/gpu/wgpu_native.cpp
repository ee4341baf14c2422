#include <wgpu.h>

#include "base/error.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

// Enum values move between patch releases, so only the version whose headers we were built with will do.
constexpr uint32_t kVersion = 0x1d000101;

// It runs callbacks before it returns, or in the poll that finds their work done.
class WgpuNative : public Library {
 public:
  explicit WgpuNative(const std::filesystem::path& path) : Library(functions_of_file(path)) {
    if (GetVersion() != kVersion) fail("the WebGPU library is not wgpu-native 29.0.1.1; run: pip install wgpu==0.32.0");
  }

  std::vector<WGPUAdapter> adapters() const override {
    WGPUInstanceExtras extras{};
    extras.chain.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras);
    extras.backends = WGPUInstanceBackend_Vulkan | WGPUInstanceBackend_Metal | WGPUInstanceBackend_DX12;
    extras.flags = WGPUInstanceFlag_DiscardHalLabels;
    WGPUInstanceDescriptor descriptor{};
    descriptor.nextInChain = &extras.chain;
    WGPUInstance instance = CreateInstance(&descriptor);
    if (instance == nullptr) return {};

    std::vector<WGPUAdapter> handles(InstanceEnumerateAdapters(instance, nullptr, nullptr));
    if (!handles.empty()) InstanceEnumerateAdapters(instance, nullptr, handles.data());
    return handles;
  }

  WGPUFeatureName subgroups() const override { return static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup); }

  WGPUFeatureName host_memory() const override {
    return static_cast<WGPUFeatureName>(WGPUNativeFeature_MappablePrimaryBuffers);
  }

  // It puts a buffer that the host may read into the host's memory.
  WGPUBuffer create_host_buffer(WGPUDevice device, WGPUBufferDescriptor descriptor) const override {
    descriptor.usage |= WGPUBufferUsage_MapRead;
    return DeviceCreateBuffer(device, &descriptor);
  }

  // It lists cooperative matrices, but refuses every device that asks for them.
  std::optional<MatrixShape> matrix_shape(WGPUAdapter /*adapter*/, int /*narrowest*/) const override { return {}; }

  void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor, const Capabilities& /*capabilities*/,
                      bool /*shader_checks*/, const WGPURequestDeviceCallbackInfo& callback) const override {
    AdapterRequestDevice(adapter, &descriptor, callback);
  }

  WGPUShaderModule compile(WGPUDevice device, std::string_view name, std::string_view source,
                           const Capabilities& /*capabilities*/, bool shader_checks) const override {
    WGPUShaderSourceWGSL wgsl{{nullptr, WGPUSType_ShaderSourceWGSL}, view_of(source)};
    const WGPUShaderModuleDescriptor shader{&wgsl.chain, view_of(name)};
    return shader_checks ? DeviceCreateShaderModule(device, &shader)
                         : DeviceCreateShaderModuleTrusted(device, &shader, WGPUShaderRuntimeChecks_None);
  }

  void poll(WGPUDevice device) const override { DevicePoll(device, 0, nullptr); }

  void collect(WGPUDevice /*device*/) const override {}

  void settle(WGPUFuture /*future*/) const override {}

  double nanoseconds_a_tick(WGPUQueue queue) const override { return QueueGetTimestampPeriod(queue); }

 private:
  TORCHWICK_FUNCTION(GetVersion)
  TORCHWICK_FUNCTION(InstanceEnumerateAdapters)
  TORCHWICK_FUNCTION(DeviceCreateShaderModuleTrusted)
  TORCHWICK_FUNCTION(DevicePoll)
  TORCHWICK_FUNCTION(QueueGetTimestampPeriod)
};

}  // namespace

const Library* open_wgpu_native(const std::filesystem::path& path) { return new WgpuNative(path); }

}  // namespace torchwick::gpu
