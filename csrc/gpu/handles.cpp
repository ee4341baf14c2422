#include "gpu/handles.h"

#include "gpu/library.h"

namespace torchwick::gpu {

void Release::operator()(WGPUBindGroup handle) const { wgpu().BindGroupRelease(handle); }
void Release::operator()(WGPUBindGroupLayout handle) const { wgpu().BindGroupLayoutRelease(handle); }
void Release::operator()(WGPUCommandBuffer handle) const { wgpu().CommandBufferRelease(handle); }
void Release::operator()(WGPUCommandEncoder handle) const { wgpu().CommandEncoderRelease(handle); }
void Release::operator()(WGPUComputePassEncoder handle) const { wgpu().ComputePassEncoderRelease(handle); }
void Release::operator()(WGPUComputePipeline handle) const { wgpu().ComputePipelineRelease(handle); }
void Release::operator()(WGPUDevice handle) const { wgpu().DeviceRelease(handle); }
void Release::operator()(WGPUPipelineLayout handle) const { wgpu().PipelineLayoutRelease(handle); }
void Release::operator()(WGPUQuerySet handle) const { wgpu().QuerySetRelease(handle); }
void Release::operator()(WGPUQueue handle) const { wgpu().QueueRelease(handle); }
void Release::operator()(WGPUShaderModule handle) const { wgpu().ShaderModuleRelease(handle); }

void Release::operator()(WGPUBuffer handle) const {
  wgpu().BufferDestroy(handle);
  wgpu().BufferRelease(handle);
}

}  // namespace torchwick::gpu
