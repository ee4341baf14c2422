#include "gpu/queue.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

// wgpu stages each write in memory of its own until the GPU has taken it.
constexpr int64_t kLargestWrite = 16 * kMiB;
constexpr int64_t kMostStagedBytes = 48 * kMiB;
// Bounds the memory in command buffers when the host runs ahead.
constexpr size_t kMostSubmissionsInFlight = 64;

}  // namespace

Queue::Queue(Device& device) : device_(device), handle_(wgpu().DeviceGetQueue(device.handle())), encoder_(device) {}

void Queue::dispatch(const Launch& launch) {
  if (timestamps_) {
    encoder_.dispatch_timed(launch, timestamps_.get(), timestamps_used_);
    timestamps_used_ += 2;
  } else {
    encoder_.dispatch(launch);
  }
  for (const BufferRange& range : launch.ranges) range.buffer->last_use = next_submission_;
}

void Queue::copy(const BufferRange& from, Buffer& to, int64_t to_offset) {
  encoder_.copy(from, to, to_offset);
  from.buffer->last_use = to.last_use = next_submission_;
}

void Queue::write(Buffer& buffer, int64_t offset, std::span<const std::byte> data) {
  // A write lands at the start of the next submission, ahead of what is already encoded.
  if (!encoder_.is_empty()) submit_uses_of(buffer);
  for (int64_t done = 0; done < std::ssize(data); done += kLargestWrite) {
    const int64_t bytes = std::min(std::ssize(data) - done, kLargestWrite);
    if (staged_bytes_ + bytes > kMostStagedBytes) wait();
    wgpu().QueueWriteBuffer(handle_.get(), buffer.handle.get(), offset + done, data.data() + done, bytes);
    device_.raise_errors("upload data");
    staged_bytes_ += bytes;
    has_writes_ = true;
    buffer.last_use = next_submission_;
  }
}

void Queue::read(Buffer& buffer, uint64_t submission, const std::function<void(const std::byte*)>& consume) {
  device_.raise_errors("run commands");
  bool mapped = false;
  WGPUBufferMapCallbackInfo request{};
  request.mode = WGPUCallbackMode_AllowSpontaneous;
  request.userdata1 = &mapped;
  request.callback = [](WGPUMapAsyncStatus status, auto, void* flag, void*) {
    *static_cast<bool*>(flag) = status == WGPUMapAsyncStatus_Success;
  };
  wgpu().settle(wgpu().BufferMapAsync(buffer.handle.get(), WGPUMapMode_Read, 0, buffer.bytes, request));
  wait_for(submission);
  if (!mapped) fail("WebGPU failed to read results back from \"{}\"", device_.name());
  consume(static_cast<const std::byte*>(wgpu().BufferGetConstMappedRange(buffer.handle.get(), 0, buffer.bytes)));
  wgpu().BufferUnmap(buffer.handle.get());
}

uint64_t Queue::submit() {
  if (!encoder_.is_empty() || has_writes_) enqueue(encoder_.finish());
  return latest_;
}

void Queue::submit(Commands commands) {
  if (!encoder_.is_empty()) submit();
  device_.check_alive();
  enqueue(commands);
}

void Queue::enqueue(const Commands& commands) {
  latest_ = in_flight_.emplace_back(wgpu().submit(handle_.get(), commands.get()));
  has_writes_ = false;
  ++next_submission_;
  if (in_flight_.size() > kMostSubmissionsInFlight) wait_for(in_flight_[kMostSubmissionsInFlight / 2]);
}

void Queue::wait_for(uint64_t submission) {
  wgpu().wait(device_.handle(), submission, submission == latest_);
  in_flight_.erase(in_flight_.begin(), std::ranges::upper_bound(in_flight_, submission));
  if (in_flight_.empty() && !has_writes_) staged_bytes_ = 0;
  device_.raise_errors("run commands");
}

void Queue::wait() {
  device_.raise_errors("run commands");
  wait_for(submit());
}

bool Queue::is_idle() {
  submit();
  device_.raise_errors("run commands");
  return wgpu().is_idle(device_.handle(), latest_);
}

void Queue::submit_uses_of(const Buffer& buffer) {
  if (buffer.last_use == next_submission_) submit();
}

void Queue::start_timing(int count) {
  const WGPUQuerySetDescriptor descriptor{nullptr, {}, WGPUQueryType_Timestamp, static_cast<uint32_t>(2 * count)};
  timestamps_.reset(wgpu().DeviceCreateQuerySet(device_.handle(), &descriptor));
  timestamps_used_ = 0;
}

std::vector<double> Queue::finish_timing() {
  const Handle<WGPUQuerySetImpl> queries = std::move(timestamps_);
  std::vector<uint64_t> ticks(timestamps_used_);
  const int64_t bytes = std::ssize(ticks) * 8;
  Buffer resolved = device_.create_buffer(bytes, Usage::Timestamps);
  Buffer readback = device_.create_buffer(bytes, Usage::Readback);
  wait();
  encoder_.resolve(queries.get(), timestamps_used_, resolved);
  copy({&resolved, 0, bytes}, readback, 0);
  read(readback, submit(), [&](const std::byte* data) { std::memcpy(ticks.data(), data, bytes); });

  const double microseconds_a_tick = wgpu().nanoseconds_a_tick(handle_.get()) / 1000.0;
  std::vector<double> times;
  for (size_t i = 0; i < ticks.size(); i += 2) {
    times.push_back(static_cast<double>(ticks[i + 1] - ticks[i]) * microseconds_a_tick);
  }
  return times;
}

}  // namespace torchwick::gpu
