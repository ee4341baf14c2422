#pragma once

#include <memory>

struct WGPUBindGroupImpl;
struct WGPUBindGroupLayoutImpl;
struct WGPUBufferImpl;
struct WGPUCommandBufferImpl;
struct WGPUCommandEncoderImpl;
struct WGPUComputePassEncoderImpl;
struct WGPUComputePipelineImpl;
struct WGPUDeviceImpl;
struct WGPUPipelineLayoutImpl;
struct WGPUQuerySetImpl;
struct WGPUQueueImpl;
struct WGPUShaderModuleImpl;

namespace torchwick::gpu {

struct Release {
  void operator()(WGPUBindGroupImpl* handle) const;
  void operator()(WGPUBindGroupLayoutImpl* handle) const;
  // Frees the memory even while bind groups refer to it. Work that uses it must have been submitted.
  void operator()(WGPUBufferImpl* handle) const;
  void operator()(WGPUCommandBufferImpl* handle) const;
  void operator()(WGPUCommandEncoderImpl* handle) const;
  void operator()(WGPUComputePassEncoderImpl* handle) const;
  void operator()(WGPUComputePipelineImpl* handle) const;
  void operator()(WGPUDeviceImpl* handle) const;
  void operator()(WGPUPipelineLayoutImpl* handle) const;
  void operator()(WGPUQuerySetImpl* handle) const;
  void operator()(WGPUQueueImpl* handle) const;
  void operator()(WGPUShaderModuleImpl* handle) const;
};

template <class Impl>
using Handle = std::unique_ptr<Impl, Release>;

}  // namespace torchwick::gpu
