#pragma once

#include <webgpu.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/capabilities.h"

namespace torchwick::gpu {

// clang-format off
#define TORCHWICK_WEBGPU_FUNCTIONS(X) \
  X(CreateInstance) \
  X(AdapterGetInfo) X(AdapterInfoFreeMembers) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterRequestDevice) \
  X(DeviceGetQueue) X(DeviceHasFeature) X(DevicePushErrorScope) X(DevicePopErrorScope) X(DeviceRelease) \
  X(DeviceDestroy) \
  X(DeviceCreateBuffer) X(BufferDestroy) X(BufferRelease) X(BufferMapAsync) X(BufferGetConstMappedRange) X(BufferUnmap) \
  X(DeviceCreateShaderModule) X(ShaderModuleRelease) \
  X(DeviceCreateBindGroupLayout) X(BindGroupLayoutRelease) X(DeviceCreatePipelineLayout) X(PipelineLayoutRelease) \
  X(DeviceCreateComputePipeline) X(ComputePipelineRelease) X(DeviceCreateBindGroup) X(BindGroupRelease) \
  X(DeviceCreateQuerySet) X(QuerySetRelease) \
  X(DeviceCreateCommandEncoder) X(CommandEncoderRelease) X(CommandEncoderFinish) X(CommandBufferRelease) \
  X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderResolveQuerySet) X(CommandEncoderBeginComputePass) \
  X(ComputePassEncoderSetPipeline) X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderDispatchWorkgroups) \
  X(ComputePassEncoderEnd) X(ComputePassEncoderRelease) \
  X(QueueWriteBuffer) X(QueueRelease)
// clang-format on

// Throws if the library lacks the function.
void* find_function(const char* name);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared, not evaluated.
#define TORCHWICK_FUNCTION(name) \
  decltype(&wgpu##name) name = reinterpret_cast<decltype(&wgpu##name)>(find_function("wgpu" #name));
// NOLINTEND(bugprone-macro-parentheses)

// The standard's functions, and below them what each library does in its own way.
class Library {
 public:
  virtual ~Library() = default;

  TORCHWICK_WEBGPU_FUNCTIONS(TORCHWICK_FUNCTION)

  virtual std::vector<WGPUAdapter> adapters() const = 0;
  virtual WGPUFeatureName subgroups() const = 0;
  // See `Capabilities::matrix_size`.
  virtual int matrix_size(WGPUAdapter adapter) const = 0;
  // Adds the library's own options and features, and returns once the callback has run.
  virtual void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor, const Capabilities& capabilities,
                              bool shader_checks, const WGPURequestDeviceCallbackInfo& callback) const = 0;
  virtual WGPUShaderModule compile(WGPUDevice device, std::string_view name, std::string_view source,
                                   const Capabilities& capabilities, bool shader_checks) const = 0;

  // Returns a number that grows with each submission.
  virtual uint64_t submit(WGPUQueue queue, WGPUCommandBuffer commands) const = 0;
  virtual void wait(WGPUDevice device, uint64_t submission, bool is_latest) const = 0;
  virtual bool is_idle(WGPUDevice device, uint64_t latest) const = 0;
  // Runs the callback, unless the library does that by itself: at once, or in `wait`.
  virtual void settle(WGPUFuture future) const = 0;
  virtual double nanoseconds_a_tick(WGPUQueue queue) const = 0;
};

std::unique_ptr<const Library> open_wgpu_native();
std::unique_ptr<const Library> open_dawn();

// Loads the library on first use.
const Library& wgpu();

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

inline std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length);
}

}  // namespace torchwick::gpu
