#include "gpu/encoder.h"

#include "gpu/library.h"

namespace torchwick::gpu {

WGPUCommandEncoder Encoder::outside_pass() {
  if (pass_) wgpu().ComputePassEncoderEnd(pass_.get());
  pass_.reset();
  if (!handle_) handle_.reset(wgpu().DeviceCreateCommandEncoder(device_.handle(), nullptr));
  return handle_.get();
}

void Encoder::dispatch(const Launch& launch) {
  if (!pass_) pass_.reset(wgpu().CommandEncoderBeginComputePass(outside_pass(), nullptr));
  wgpu().ComputePassEncoderSetPipeline(pass_.get(), launch.pipeline.handle.get());
  wgpu().ComputePassEncoderSetBindGroup(pass_.get(), 0, launch.group.get(), 0, nullptr);
  wgpu().ComputePassEncoderDispatchWorkgroups(pass_.get(), launch.width, launch.height, 1);
  ++dispatches_;
}

void Encoder::dispatch_timed(const Launch& launch, WGPUQuerySet timestamps, uint32_t first) {
  const WGPUPassTimestampWrites writes{nullptr, timestamps, first, first + 1};
  const WGPUComputePassDescriptor descriptor{nullptr, {}, &writes};
  pass_.reset(wgpu().CommandEncoderBeginComputePass(outside_pass(), &descriptor));
  dispatch(launch);
  outside_pass();
}

void Encoder::resolve(WGPUQuerySet timestamps, uint32_t count, Buffer& to) {
  wgpu().CommandEncoderResolveQuerySet(outside_pass(), timestamps, 0, count, to.handle.get(), 0);
}

void Encoder::copy(const BufferRange& from, Buffer& to, int64_t to_offset) {
  wgpu().CommandEncoderCopyBufferToBuffer(outside_pass(), from.buffer->handle.get(), from.offset, to.handle.get(),
                                          to_offset, from.bytes);
}

Commands Encoder::finish() {
  Commands commands(wgpu().CommandEncoderFinish(outside_pass(), nullptr));
  handle_.reset();
  dispatches_ = 0;
  // wgpu-native aborts on submitting commands that are invalid.
  device_.raise_errors("encode commands");
  return commands;
}

}  // namespace torchwick::gpu
