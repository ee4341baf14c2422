#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/settings.h"
#include "gpu/adapter.h"
#include "gpu/handles.h"

namespace torchwick::gpu {

struct Buffer {
  Handle<WGPUBufferImpl> handle;
  int64_t bytes = 0;
  // Never reused, unlike the handle's address.
  uint64_t id = 0;
  // The number of the last submission that uses the buffer, which may still be in the making.
  uint64_t last_use = 0;
  // For more memory than one buffer holds, these take the place of `handle`. See runtime/segments.h.
  std::vector<Buffer> segments = {};
  bool is_in_host_memory = false;
};

// `HostStorage` lies in the host's memory, and kernels read it there.
enum class Usage : uint8_t { Storage, HostStorage, Uniform, Upload, Readback, Timestamps };

struct Pipeline {
  Handle<WGPUBindGroupLayoutImpl> layout;
  Handle<WGPUComputePipelineImpl> handle;
  uint64_t id = 0;
};

using BindGroup = Handle<WGPUBindGroupImpl>;

struct BufferRange {
  Buffer* buffer;
  int64_t offset;
  int64_t bytes;
};

// Makes WebGPU objects, and turns WebGPU's errors into exceptions. It is not thread-safe.
class Device {
 public:
  Device(const Adapter& adapter, const Settings& settings);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  WGPUDeviceImpl* handle() const { return handle_.get(); }
  const std::string& name() const { return name_; }
  const Capabilities& capabilities() const { return capabilities_; }
  bool has_timestamps() const { return timestamps_; }

  // The handle is null if there is no memory for it.
  Buffer try_create_buffer(int64_t bytes, Usage usage);
  Buffer create_buffer(int64_t bytes, Usage usage);
  // Binding 0 is uniform; the rest are storage. Several threads may call this one at once.
  Pipeline create_pipeline(const std::string& name, const std::string& source, const std::vector<bool>& writable);
  BindGroup create_bind_group(const Pipeline& pipeline, std::span<const BufferRange> ranges);

  // Throws what WebGPU reported since the last call; once the device is lost, always.
  void raise_errors(std::string_view doing);
  // Any thread may call this one.
  void raise_if_lost() {
    if (lost_) raise_errors("");
  }
  // Asks the library, which reports a loss only to calls that use the device, and aborts if that is a submission.
  void check_alive();
  // Makes this call and all later ones throw, since memory can no longer be trusted.
  [[noreturn]] void give_up(std::string cause);
  // Any thread may call this one, from a callback too.
  void record_error(std::string message, bool lost);
  // As a driver reset would.
  void lose();

 private:
  [[noreturn]] void raise_loss() const;

  std::string name_;
  Capabilities capabilities_;
  bool shader_checks_;
  bool timestamps_ = false;
  std::atomic<uint64_t> next_id_ = 1;
  std::mutex error_mutex_;
  std::string error_;
  std::atomic<bool> lost_ = false;
  Handle<WGPUDeviceImpl> handle_;
};

// What kernels may assume once the settings are applied.
Capabilities usable_capabilities(const Adapter& adapter, const Settings& settings);
// No optional feature, and the specification's limits but for the size of a buffer.
Capabilities core_capabilities(const Capabilities& own);

}  // namespace torchwick::gpu
