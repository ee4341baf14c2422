#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <span>

#include "gpu/encoder.h"

namespace torchwick::gpu {

// What kernels leave for the next readback.
struct Record {
  // The first fault: its kind, an index in two words and the size that it missed, and then the number of faults.
  std::array<uint32_t, 5> fault{};
  // Each submission ends by adding one, so a submission that died shows here even if the library calls it a success.
  uint32_t fence_value = 0;
};

// Submits work in batches. Everything takes effect in the order of the calls. It is not thread-safe.
// A wait can be interrupted by the host, and gives the device up if no submission finishes in time.
class Queue {
 public:
  enum class Mishap : uint8_t { None, Fails, NeverEnds };

  Queue(Device& device, const Settings& settings);

  // The buffer that holds the Record.
  Buffer& record() { return record_; }

  void dispatch(const Launch& launch);
  // Offsets and sizes are multiples of 4.
  void copy(const BufferRange& from, Buffer& to, int64_t to_offset);
  void write(Buffer& buffer, int64_t offset, std::span<const std::byte> data);
  // Waits until the GPU has done with an upload buffer, and has `produce` write its first `bytes`.
  void fill(Buffer& buffer, int64_t bytes, const std::function<void(std::span<std::byte>)>& produce);

  // Each of these returns the number of the latest submission.
  uint64_t submit();
  // After the work so far, `encode_copies` fills a readback buffer, and the Record follows at `record_offset`.
  uint64_t submit_readback(const std::function<void()>& encode_copies, Buffer& to, int64_t record_offset);
  // Waits for that submission, shows `consume` the buffer, and returns the Record. Throws if a submission has died.
  Record read(Buffer& buffer, int64_t record_offset, uint64_t submission,
              const std::function<void(const std::byte*)>& consume);

  // For work that is encoded now and submitted later, after the work so far. Its buffers must then still exist.
  Commands finish_for_later(Encoder& encoder);
  void submit(Commands commands);

  void wait_for(uint64_t submission);
  void wait() { wait_for(submit()); }
  // Until the submissions that are under way hold no more work than this.
  void wait_for_backlog(int64_t work);
  bool is_idle();
  // Such a buffer may not be destroyed.
  bool has_unsubmitted_use(const Buffer& buffer) const;

  size_t unsubmitted_dispatches() const { return encoder_.dispatches(); }
  int64_t unsubmitted_work() const { return unsubmitted_work_; }
  // Without the dispatches that may do far less than their estimates.
  int64_t unsubmitted_sure_work() const { return unsubmitted_sure_work_; }
  size_t submissions_in_flight() const { return submitted_ - finished_; }
  uint64_t submissions() const { return submitted_; }
  // Whether a readback has shown that every submission so far ran, and without a fault.
  bool is_verified() const { return verified_ == submitted_ && encoder_.is_empty() && !has_writes_; }

  // The next `count` dispatches each get a pass of their own between timestamps. Needs `Device::has_timestamps`.
  void start_timing(int count);
  // Their times in microseconds.
  std::vector<double> finish_timing();

  // For tests: what becomes of the next submission.
  void plan_mishap(Mishap mishap) { mishap_ = mishap; }

 private:
  void signal_fence(Encoder& encoder);
  void enqueue(const Commands& commands);
  void map(Buffer& buffer, Usage usage, uint64_t submission);
  void poll_until(const std::function<bool()>& is_done, bool interruptible);

  Device& device_;
  Handle<WGPUQueueImpl> handle_;
  Encoder encoder_;
  std::chrono::seconds timeout_;
  bool checks_fence_;
  Buffer record_;
  Buffer no_parameters_;
  Pipeline fence_pipeline_;
  BindGroup fence_group_;
  Handle<WGPUQuerySetImpl> timestamps_;
  uint32_t timestamp_count_ = 0;
  uint32_t timestamps_used_ = 0;
  bool has_writes_ = false;
  int64_t staged_bytes_ = 0;
  int64_t unsubmitted_work_ = 0;
  int64_t unsubmitted_sure_work_ = 0;
  uint64_t submitted_ = 0;
  uint64_t verified_ = 0;
  // Callbacks set these, perhaps on another thread. The second is a WGPUMapAsyncStatus, or 0 while a map is pending.
  std::atomic<uint64_t> finished_ = 0;
  std::atomic<int> map_status_ = 0;
  // The work of the latest submissions.
  std::deque<int64_t> recent_work_;
  Mishap mishap_ = Mishap::None;
};

}  // namespace torchwick::gpu
