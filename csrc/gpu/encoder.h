#pragma once

#include <span>

#include "gpu/device.h"

namespace torchwick::gpu {

// Encoded work, which can be submitted once.
using Commands = Handle<WGPUCommandBufferImpl>;

struct Launch {
  const Pipeline& pipeline;
  const BindGroup& group;
  // Those of `group`.
  std::span<const BufferRange> ranges;
  uint32_t width;
  uint32_t height;
  // See plan::Dispatch::work.
  int64_t work = 0;
  bool may_do_far_less = false;
};

// Gathers work into commands. It is not thread-safe.
class Encoder {
 public:
  explicit Encoder(Device& device) : device_(device) {}

  void dispatch(const Launch& launch);
  // In a pass of its own, between the timestamps `first` and `first + 1`.
  void dispatch_timed(const Launch& launch, WGPUQuerySetImpl* timestamps, uint32_t first);
  void resolve(WGPUQuerySetImpl* timestamps, uint32_t count, Buffer& to);
  // Offsets and sizes are multiples of 4.
  void copy(const BufferRange& from, Buffer& to, int64_t to_offset);
  // Leaves the encoder empty.
  Commands finish();

  bool is_empty() const { return !handle_; }
  size_t dispatches() const { return dispatches_; }

 private:
  WGPUCommandEncoderImpl* outside_pass();

  Device& device_;
  Handle<WGPUCommandEncoderImpl> handle_;
  Handle<WGPUComputePassEncoderImpl> pass_;
  size_t dispatches_ = 0;
};

}  // namespace torchwick::gpu
