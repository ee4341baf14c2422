#pragma once

#include <webgpu.h>
#include <wgpu.h>

#include <string>
#include <string_view>

namespace torchwick::gpu {

// clang-format off
#define TORCHWICK_WEBGPU_FUNCTIONS(X) \
  X(GetVersion) X(CreateInstance) X(InstanceEnumerateAdapters) \
  X(AdapterGetInfo) X(AdapterInfoFreeMembers) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterRequestDevice) \
  X(DeviceGetQueue) X(DeviceHasFeature) X(DevicePoll) X(DevicePushErrorScope) X(DevicePopErrorScope) X(DeviceRelease) \
  X(DeviceDestroy) \
  X(DeviceCreateBuffer) X(BufferDestroy) X(BufferRelease) X(BufferMapAsync) X(BufferGetConstMappedRange) X(BufferUnmap) \
  X(DeviceCreateShaderModule) X(DeviceCreateShaderModuleTrusted) X(ShaderModuleRelease) \
  X(DeviceCreateBindGroupLayout) X(BindGroupLayoutRelease) X(DeviceCreatePipelineLayout) X(PipelineLayoutRelease) \
  X(DeviceCreateComputePipeline) X(ComputePipelineRelease) X(DeviceCreateBindGroup) X(BindGroupRelease) \
  X(DeviceCreateQuerySet) X(QuerySetRelease) \
  X(DeviceCreateCommandEncoder) X(CommandEncoderRelease) X(CommandEncoderFinish) X(CommandBufferRelease) \
  X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderResolveQuerySet) X(CommandEncoderBeginComputePass) \
  X(ComputePassEncoderSetPipeline) X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderDispatchWorkgroups) \
  X(ComputePassEncoderEnd) X(ComputePassEncoderRelease) \
  X(QueueSubmitForIndex) X(QueueWriteBuffer) X(QueueGetTimestampPeriod) X(QueueRelease)
// clang-format on

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is declared, not evaluated.
#define TORCHWICK_DECLARE(name) decltype(&wgpu##name) name;
  TORCHWICK_WEBGPU_FUNCTIONS(TORCHWICK_DECLARE)
#undef TORCHWICK_DECLARE
};

// Loads the library on first use.
const Library& wgpu();

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

inline std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length);
}

}  // namespace torchwick::gpu
