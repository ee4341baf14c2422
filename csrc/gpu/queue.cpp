#include "gpu/queue.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "gpu/library.h"
#include "gpu/short_sleep.h"

namespace torchwick::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// wgpu stages each write in memory of its own until the GPU has taken it.
constexpr int64_t kLargestWrite = 16 * kMiB;
constexpr int64_t kMostStagedBytes = 48 * kMiB;
// Bounds the memory in command buffers when the host runs ahead.
constexpr size_t kMostSubmissionsInFlight = 64;

constexpr const char* kSignalFence = R"(
@group(0) @binding(1) var<storage, read_write> record: array<u32>;
@compute @workgroup_size(1) fn main() { record[5] += 1u; }
)";
static_assert(offsetof(Record, fence_value) == 5 * sizeof(uint32_t));

// Long enough for other programs' turns on the GPU. A software adapter also compiles its shaders in that time.
std::chrono::seconds timeout_for(const Device& device, const Settings& settings) {
  if (settings.timeout_seconds > 0) return std::chrono::seconds(std::min<int64_t>(settings.timeout_seconds, INT32_MAX));
  return device.capabilities().kind == AdapterKind::Software ? 600s : 60s;
}

// A sleep ends some 100 microseconds late, which a short wait would feel. But only a discrete GPU leaves the processor
// and its power budget with nothing better to do.
std::chrono::microseconds time_to_spin(AdapterKind kind) {
  if (kind == AdapterKind::Software) return 0us;
  return kind == AdapterKind::Discrete ? 5ms : 500us;
}

}  // namespace

Queue::Queue(Device& device, const Settings& settings)
    : device_(device),
      handle_(wgpu().DeviceGetQueue(device.handle())),
      encoder_(device),
      timeout_(timeout_for(device, settings)),
      checks_fence_(!settings.kernels.has_no_gpu),
      record_(device.create_buffer(kBindingAlignment, Usage::Storage)),
      no_parameters_(device.create_buffer(kBindingAlignment, Usage::Uniform)),
      fence_pipeline_(device.create_pipeline("fence", kSignalFence, {true})) {
  const std::array<BufferRange, 2> ranges = {{{&no_parameters_, 0, 16}, {&record_, 0, record_.bytes}}};
  fence_group_ = device.create_bind_group(fence_pipeline_, ranges);
}

void Queue::dispatch(const Launch& launch) {
  // An error may have ended the timing early. So only the announced dispatches are timed.
  if (timestamps_ && timestamps_used_ < timestamp_count_) {
    encoder_.dispatch_timed(launch, timestamps_.get(), timestamps_used_);
    timestamps_used_ += 2;
  } else {
    encoder_.dispatch(launch);
  }
  unsubmitted_work_ += launch.work;
  if (!launch.may_do_far_less) unsubmitted_sure_work_ += launch.work;
  for (const BufferRange& range : launch.ranges) range.buffer->last_use = submitted_ + 1;
}

void Queue::copy(const BufferRange& from, Buffer& to, int64_t to_offset) {
  encoder_.copy(from, to, to_offset);
  from.buffer->last_use = to.last_use = submitted_ + 1;
}

void Queue::write(Buffer& buffer, int64_t offset, std::span<const std::byte> data) {
  // A write lands at the start of the next submission, ahead of what is already encoded.
  if (!encoder_.is_empty() && has_unsubmitted_use(buffer)) submit();
  for (int64_t done = 0; done < std::ssize(data); done += kLargestWrite) {
    const int64_t bytes = std::min(std::ssize(data) - done, kLargestWrite);
    if (staged_bytes_ + bytes > kMostStagedBytes) wait();
    wgpu().QueueWriteBuffer(handle_.get(), buffer.handle.get(), offset + done, data.data() + done, bytes);
    device_.raise_errors("upload data");
    staged_bytes_ += bytes;
    has_writes_ = true;
    buffer.last_use = submitted_ + 1;
  }
}

void Queue::signal_fence(Encoder& encoder) {
  encoder.dispatch({.pipeline = fence_pipeline_, .group = fence_group_, .ranges = {}, .width = 1, .height = 1});
}

Commands Queue::finish_for_later(Encoder& encoder) {
  signal_fence(encoder);
  return encoder.finish();
}

uint64_t Queue::submit() {
  if (!encoder_.is_empty() || has_writes_) enqueue(finish_for_later(encoder_));
  return submitted_;
}

// The fence's dispatch joins the pass that is open. If the copies after it fail, the readback holds an earlier Record.
uint64_t Queue::submit_readback(const std::function<void()>& encode_copies, Buffer& to, int64_t record_offset) {
  signal_fence(encoder_);
  encode_copies();
  copy({&record_, 0, sizeof(Record)}, to, record_offset);
  enqueue(encoder_.finish());
  return submitted_;
}

void Queue::submit(Commands commands) {
  if (!encoder_.is_empty()) submit();
  device_.check_alive();
  enqueue(commands);
}

void Queue::enqueue(const Commands& commands) {
  const Mishap mishap = std::exchange(mishap_, Mishap::None);
  const Commands nothing = mishap == Mishap::Fails ? Encoder(device_).finish() : Commands();
  WGPUCommandBuffer buffer = nothing ? nothing.get() : commands.get();
  wgpu().QueueSubmit(handle_.get(), 1, &buffer);

  WGPUQueueWorkDoneCallbackInfo done{};
  done.mode = WGPUCallbackMode_AllowSpontaneous;
  done.userdata1 = this;
  done.callback = [](WGPUQueueWorkDoneStatus status, WGPUStringView message, void* self, void*) {
    auto* queue = static_cast<Queue*>(self);
    if (status == WGPUQueueWorkDoneStatus_Error) queue->device_.record_error(text_of(message), true);
    ++queue->finished_;
  };
  if (mishap != Mishap::NeverEnds) wgpu().QueueOnSubmittedWorkDone(handle_.get(), done);

  ++submitted_;
  has_writes_ = false;
  unsubmitted_sure_work_ = 0;
  recent_work_.push_front(std::exchange(unsubmitted_work_, 0));
  recent_work_.resize(std::min(recent_work_.size(), kMostSubmissionsInFlight));
  if (submissions_in_flight() > kMostSubmissionsInFlight) wait_for(submitted_ - kMostSubmissionsInFlight / 2);
}

void Queue::map(Buffer& buffer, Usage usage, uint64_t submission) {
  const WGPUMapMode mode = usage == Usage::Upload ? WGPUMapMode_Write : WGPUMapMode_Read;
  // Mapping comes second, so that an interrupt leaves none pending.
  wait_for(submission);
  WGPUBufferMapCallbackInfo request{};
  request.mode = WGPUCallbackMode_AllowSpontaneous;
  request.userdata1 = &map_status_;
  request.callback = [](WGPUMapAsyncStatus status, auto, void* out, void*) {
    *static_cast<std::atomic<int>*>(out) = static_cast<int>(status);
  };
  map_status_ = 0;
  wgpu().BufferMapAsync(buffer.handle.get(), mode, 0, buffer.bytes, request);
  poll_until([&] { return map_status_ != 0; }, false);
  if (map_status_ != WGPUMapAsyncStatus_Success) {
    fail("WebGPU failed to {} \"{}\"", mode == WGPUMapMode_Read ? "read results back from" : "upload data to",
         device_.name());
  }
}

void Queue::fill(Buffer& buffer, int64_t bytes, const std::function<void(std::span<std::byte>)>& produce) {
  map(buffer, Usage::Upload, has_unsubmitted_use(buffer) ? submit() : buffer.last_use);
  produce({static_cast<std::byte*>(wgpu().BufferGetMappedRange(buffer.handle.get(), 0, buffer.bytes)),
           static_cast<size_t>(bytes)});
  wgpu().BufferUnmap(buffer.handle.get());
}

Record Queue::read(Buffer& buffer, int64_t record_offset, uint64_t submission,
                   const std::function<void(const std::byte*)>& consume) {
  map(buffer, Usage::Readback, submission);
  const auto* data =
      static_cast<const std::byte*>(wgpu().BufferGetConstMappedRange(buffer.handle.get(), 0, buffer.bytes));
  Record record;
  std::memcpy(static_cast<void*>(&record), data + record_offset, sizeof record);
  const bool all_ran = record.fence_value == static_cast<uint32_t>(submission) || !checks_fence_;
  if (all_ran) consume(data);
  wgpu().BufferUnmap(buffer.handle.get());
  if (!all_ran) {
    device_.give_up(
        "the GPU did not finish a batch of work, though its driver reported no error. A driver drops work that runs "
        "out of memory, or that its watchdog stops");
  }
  if (record.fault[0] == 0) verified_ = std::max(verified_, submission);
  return record;
}

// The libraries' own waits can be neither interrupted nor timed out.
void Queue::poll_until(const std::function<bool()>& is_done, bool interruptible) {
  const Clock::time_point start = Clock::now();
  Clock::time_point progressed = start;
  Clock::time_point checked = start;
  for (uint64_t finished = finished_; !is_done();) {
    device_.raise_errors("run commands");
    const Clock::time_point now = Clock::now();
    wgpu().poll(device_.handle());
    if (is_done()) break;
    if (finished != finished_) progressed = now;
    finished = finished_;
    if (now - progressed > timeout_) {
      device_.give_up(fmt::format(
          "the GPU finished no work for {} seconds, so it or its driver has hung. If it is only busy, raise "
          "TORCHWICK_TIMEOUT",
          timeout_.count()));
    }
    if (interruptible && now - checked > 50ms) {
      host().check_for_interrupt();
      checked = Clock::now();
    }
    if (now - start < time_to_spin(device_.capabilities().kind)) {
      std::this_thread::yield();
    } else {
      short_sleep(std::clamp<Clock::duration>((now - start) / 256, 20us, 2ms));
    }
  }
  device_.raise_errors("run commands");
}

void Queue::wait_for(uint64_t submission) {
  poll_until([&] { return finished_ >= submission; }, true);
  if (submissions_in_flight() > 0) return;
  wgpu().collect(device_.handle());
  if (!has_writes_) staged_bytes_ = 0;
}

void Queue::wait_for_backlog(int64_t work) {
  for (size_t age = 0; age < std::min(submissions_in_flight(), recent_work_.size()); ++age) {
    work -= recent_work_[age];
    if (work < 0) return wait_for(submitted_ - age);
  }
}

bool Queue::is_idle() {
  submit();
  device_.raise_errors("run commands");
  wgpu().poll(device_.handle());
  return submissions_in_flight() == 0;
}

bool Queue::has_unsubmitted_use(const Buffer& buffer) const {
  return buffer.last_use > submitted_ ||
         std::ranges::any_of(buffer.segments, [&](const Buffer& segment) { return has_unsubmitted_use(segment); });
}

void Queue::start_timing(int count) {
  timestamp_count_ = 2 * count;
  const WGPUQuerySetDescriptor descriptor{nullptr, {}, WGPUQueryType_Timestamp, timestamp_count_};
  timestamps_.reset(wgpu().DeviceCreateQuerySet(device_.handle(), &descriptor));
  timestamps_used_ = 0;
}

std::vector<double> Queue::finish_timing() {
  const Handle<WGPUQuerySetImpl> queries = std::move(timestamps_);
  std::vector<uint64_t> ticks(timestamps_used_);
  const int64_t bytes = std::ssize(ticks) * 8;
  Buffer resolved = device_.create_buffer(bytes, Usage::Timestamps);
  Buffer readback = device_.create_buffer(bytes + int64_t{sizeof(Record)}, Usage::Readback);
  wait();
  encoder_.resolve(queries.get(), timestamps_used_, resolved);
  const uint64_t submission = submit_readback([&] { copy({&resolved, 0, bytes}, readback, 0); }, readback, bytes);
  read(readback, bytes, submission, [&](const std::byte* data) { std::memcpy(ticks.data(), data, bytes); });

  const double microseconds_a_tick = wgpu().nanoseconds_a_tick(handle_.get()) / 1000.0;
  std::vector<double> times;
  for (size_t i = 0; i < ticks.size(); i += 2) {
    times.push_back(static_cast<double>(ticks[i + 1] - ticks[i]) * microseconds_a_tick);
  }
  return times;
}

}  // namespace torchwick::gpu
