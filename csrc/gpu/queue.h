#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <span>

#include "gpu/encoder.h"

namespace torchwick::gpu {

// Submits work in batches. Everything takes effect in the order of the calls. It is not thread-safe.
class Queue {
 public:
  explicit Queue(Device& device);

  void dispatch(const Launch& launch);
  // Offsets and sizes are multiples of 4.
  void copy(const BufferRange& from, Buffer& to, int64_t to_offset);
  void write(Buffer& buffer, int64_t offset, std::span<const std::byte> data);
  // Waits for the submission that last wrote a readback buffer, and shows `consume` its contents.
  void read(Buffer& buffer, uint64_t submission, const std::function<void(const std::byte*)>& consume);

  // Returns the library's number for the latest submission.
  uint64_t submit();
  // After the work so far. The buffers that they use must still exist.
  void submit(Commands commands);
  void wait();
  bool is_idle();
  // Must come before a buffer is destroyed.
  void submit_uses_of(const Buffer& buffer);

  size_t unsubmitted_dispatches() const { return encoder_.dispatches(); }
  size_t submissions_in_flight() const { return in_flight_.size(); }
  uint64_t submissions() const { return next_submission_ - 1; }

  // The next `count` dispatches each get a pass of their own between timestamps. Needs `Device::has_timestamps`.
  void start_timing(int count);
  // Their times in microseconds.
  std::vector<double> finish_timing();

 private:
  void enqueue(const Commands& commands);
  void wait_for(uint64_t submission);

  Device& device_;
  Handle<WGPUQueueImpl> handle_;
  Encoder encoder_;
  Handle<WGPUQuerySetImpl> timestamps_;
  uint32_t timestamps_used_ = 0;
  bool has_writes_ = false;
  int64_t staged_bytes_ = 0;
  uint64_t next_submission_ = 1;
  uint64_t latest_ = 0;
  std::deque<uint64_t> in_flight_;
};

}  // namespace torchwick::gpu
