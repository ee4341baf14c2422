#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/host.h"
#include "base/lru_cache.h"
#include "base/settings.h"
#include "gpu/queue.h"
#include "plan/plan.h"
#include "runtime/pacer.h"
#include "runtime/pool.h"

namespace torchwick::runtime {

class Runtime;

using Memory = gpu::Buffer;

struct GiveBack {
  Runtime* runtime = nullptr;
  Pool* pool = nullptr;

  void operator()(gpu::Buffer* buffer) const;
};

// Device memory that returns to its pool. Without a pool, it is borrowed.
using Block = std::unique_ptr<gpu::Buffer, GiveBack>;

// A plan with its pipelines built and its parameters uploaded.
struct Executable : std::enable_shared_from_this<Executable> {
  struct Step {
    std::shared_ptr<gpu::Pipeline> pipeline;
    int64_t parameters_offset;
    int64_t parameters_bytes;
  };

  // Never reused, unlike the address.
  uint64_t id = 0;
  plan::Plan plan;
  std::vector<Step> steps;
  Block parameters;
};

struct Download {
  gpu::Buffer* from;
  int64_t offset;
  std::span<std::byte> to;
};

// Bytes on their way to the host, which later work does not hold up.
struct PendingDownload {
  Block staging;
  uint64_t submission = 0;
};

// Submitting as it goes lets an idle device start early; a busy one gains nothing from that.
enum class Submit : uint8_t { Early, Later };

// One open device: its memory, its queue and its caches. Any thread may call it. Work takes effect in call order, and
// a fault that a kernel reports is thrown by the next `download` or `synchronize`.
class Runtime {
 public:
  Runtime(const gpu::Adapter& adapter, const Settings& settings);

  const Capabilities& capabilities() const { return device_.capabilities(); }

  Block allocate(int64_t bytes);
  // Kernels read it more slowly, and it counts toward none of the device's figures.
  Block allocate_in_host_memory(int64_t bytes);
  // `offset` is a multiple of 4, and the rest of the last word becomes zero.
  void upload(gpu::Buffer& to, int64_t offset, std::span<const std::byte> data);
  // The same for whole words that `produce` writes straight into staging memory. It may not call the runtime.
  void upload(gpu::Buffer& to, int64_t offset, int64_t bytes, const std::function<void(std::span<std::byte>)>& produce);
  // Copies whole words from each of `rows` rows to the start of a longer one. Neither memory may have segments.
  void copy_rows(const gpu::BufferRange& first_row, int64_t from_stride, gpu::Buffer& to, int64_t to_stride,
                 int64_t rows);
  // Whole words, between memories that have no segments. They may be the same.
  void copy(const gpu::BufferRange& from, gpu::Buffer& to, int64_t offset);
  // One wait for all, unless they exceed the staging buffer.
  void download(std::span<const Download> downloads);
  // From the start of `from`, whole words only.
  PendingDownload start_download(gpu::Buffer& from, int64_t bytes);
  void finish_download(PendingDownload pending, std::span<std::byte> to);

  std::shared_ptr<const Executable> load(plan::Plan plan);
  // Other threads may use the device meanwhile.
  void build_pipelines(std::span<const plan::Plan> plans);
  // Waits for all work, and then times one run. It is not counted as the user's.
  double seconds_for(const Executable& executable, std::span<gpu::Buffer* const> arguments);
  void run(const Executable& executable, std::span<gpu::Buffer* const> arguments, Submit submit = Submit::Early);

  // Starts the work so far without waiting for it.
  void flush();
  void synchronize();
  bool is_idle();

  MemoryUse memory_use();
  void reset_memory_peaks();
  void release_idle_memory();

  // For tests that count the shaders which are compiled.
  void forget_pipelines();
  // For tests of what follows a driver reset.
  void lose_device();
  void plan_mishap(gpu::Queue::Mishap mishap);
  // For tests of a slow device, in work a second. Zero goes back to measuring.
  void pretend_speed(double speed);

  // A forked child shares the driver's state but not its threads; any use would hang.
  static void note_fork();
  static bool is_forked();

 private:
  friend struct GiveBack;
  class Session;
  using Pipelines = std::map<const plan::Shader*, std::shared_ptr<gpu::Pipeline>>;

  struct CachedBindGroup {
    gpu::BindGroup group;
    std::weak_ptr<const Executable> user;
  };

  // Metal hangs on an encoder with too many passes.
  static constexpr size_t kLargestBatch = 512;

  static size_t batch_size(size_t earlier_batches);
  static bool is_long(const Executable& executable);
  static int64_t work_of(const plan::Dispatch& dispatch, std::span<gpu::Buffer* const> buffers);

  // Builds those that are missing, on all cores.
  Pipelines pipelines_for(std::span<const plan::Plan> plans);
  // These hold until the next call. The second takes parameters and a number of workgroups in place of the step's own.
  gpu::Launch launch_of(const Executable& executable, size_t step, std::span<gpu::Buffer* const> buffers);
  gpu::Launch launch_of(const Executable& executable, size_t step, std::span<gpu::Buffer* const> buffers,
                        const gpu::BufferRange& parameters, int64_t workgroups);
  void update_segments(const plan::Dispatch& dispatch, std::span<gpu::Buffer* const> buffers);
  // The host buffer that this dispatch should get a copy of, if any.
  static gpu::Buffer* far_weights(const plan::Dispatch& dispatch, std::span<gpu::Buffer* const> buffers);
  // Null if none is needed, or there is no room.
  Block room_for_far_weights(const Executable& executable, std::span<gpu::Buffer* const> buffers);
  void run_paced(const Executable& executable, std::span<gpu::Buffer* const> buffers, Submit submit, gpu::Buffer* room);
  void run_in_parts(const Executable& executable, size_t step, std::span<gpu::Buffer* const> buffers);
  void make_room_for(int64_t work);
  void submit_paced();
  void run_in_batches(const Executable& executable, std::span<gpu::Buffer* const> buffers);
  void run_timed(const Executable& executable, std::span<gpu::Buffer* const> buffers);
  void read_back(std::span<const Download> downloads);
  void raise_any_fault(const gpu::Record& record);

  Mutex mutex_;
  Settings settings_;
  gpu::Device device_;
  gpu::Queue queue_;
  Pool tensors_;
  Pool host_tensors_;
  Pool uniforms_;
  Pool readbacks_;
  gpu::Buffer staging_;
  // The host fills one while the GPU copies from the others. The first was used longest ago.
  std::deque<gpu::Buffer> upload_staging_;
  Pacer pacer_;
  uint64_t submissions_counted_ = 0;
  LruCache<std::shared_ptr<gpu::Pipeline>> pipelines_{2048};
  LruCache<CachedBindGroup> bind_groups_{32768};
  uint64_t bind_groups_made_ = 0;
  uint64_t plans_loaded_ = 0;
  // Null for a batch that has run only once.
  LruCache<gpu::Commands> spare_commands_{64};
  std::vector<gpu::BufferRange> launch_ranges_;
  Key launch_key_;
};

}  // namespace torchwick::runtime
