#include "gpu/device.h"

#include <utility>

#include "base/error.h"
#include "gpu/library.h"

namespace torchwick::gpu {
namespace {

WGPUBufferUsage flags_of(Usage usage) {
  switch (usage) {
    case Usage::HostStorage:
    case Usage::Storage: return WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;
    case Usage::Uniform: return WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst;
    case Usage::Upload: return WGPUBufferUsage_MapWrite | WGPUBufferUsage_CopySrc;
    case Usage::Readback: return WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst;
    default: return WGPUBufferUsage_QueryResolve | WGPUBufferUsage_CopySrc;
  }
}

// The device enforces exactly what kernels are told, so that core limits are tested and not just assumed.
WGPULimits limits_for(const Adapter& adapter, const Capabilities& capabilities, bool core) {
  WGPULimits limits{};
  wgpu().AdapterGetLimits(adapter.handle, &limits);
  limits.maxStorageBufferBindingSize = capabilities.max_binding_bytes;
  limits.maxStorageBuffersPerShaderStage = capabilities.max_storage_buffers;
  limits.maxComputeWorkgroupStorageSize = static_cast<uint32_t>(capabilities.max_workgroup_bytes);
  limits.minStorageBufferOffsetAlignment = limits.minUniformBufferOffsetAlignment = kBindingAlignment;
  limits.maxImmediateSize = 0;
  if (core) {
    limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = 256;
    limits.maxComputeWorkgroupsPerDimension = 65535;
  }
  return limits;
}

}  // namespace

Capabilities core_capabilities(const Capabilities& own) {
  Capabilities core{.kind = own.kind, .max_buffer_bytes = own.max_buffer_bytes};
  core.max_binding_bytes = std::min(core.max_binding_bytes, own.max_binding_bytes);
  return core;
}

Capabilities usable_capabilities(const Adapter& adapter, const Settings& settings) {
  Capabilities usable = adapter.capabilities;
  usable.max_buffer_bytes = std::min(usable.max_buffer_bytes, round_down(settings.buffer_limit, kBindingAlignment));
  usable.max_binding_bytes = std::min(usable.max_binding_bytes, usable.max_buffer_bytes);
  return settings.kernels.core_limits ? core_capabilities(usable) : usable;
}

Device::Device(const Adapter& adapter, const Settings& settings)
    : name_(adapter.name),
      capabilities_(usable_capabilities(adapter, settings)),
      shader_checks_(settings.shader_checks) {
  std::vector<WGPUFeatureName> features;
  if (capabilities_.min_subgroup_size > 1) features.push_back(wgpu().subgroups());
  if (wgpu().AdapterHasFeature(adapter.handle, wgpu().host_memory()) != 0) features.push_back(wgpu().host_memory());
  // A profiler may start at any time.
  const bool may_time = settings.show_times || !settings.kernels.core_limits;
  if (may_time && wgpu().AdapterHasFeature(adapter.handle, WGPUFeatureName_TimestampQuery) != 0)
    features.push_back(WGPUFeatureName_TimestampQuery);
  const WGPULimits limits = limits_for(adapter, capabilities_, settings.kernels.core_limits);

  WGPUDeviceDescriptor descriptor{};
  descriptor.requiredFeatureCount = features.size();
  descriptor.requiredFeatures = features.data();
  descriptor.requiredLimits = &limits;
  descriptor.uncapturedErrorCallbackInfo.userdata1 = descriptor.deviceLostCallbackInfo.userdata1 = this;
  descriptor.uncapturedErrorCallbackInfo.callback = [](auto, auto, WGPUStringView message, void* self, void*) {
    static_cast<Device*>(self)->record_error(text_of(message), false);
  };
  descriptor.deviceLostCallbackInfo.mode = WGPUCallbackMode_AllowSpontaneous;
  descriptor.deviceLostCallbackInfo.callback = [](auto, auto, WGPUStringView message, void* self, void*) {
    static_cast<Device*>(self)->record_error(text_of(message), true);
  };

  WGPURequestDeviceCallbackInfo request{};
  request.mode = WGPUCallbackMode_AllowSpontaneous;
  request.userdata1 = this;
  request.callback = [](auto, WGPUDevice device, WGPUStringView message, void* self, void*) {
    static_cast<Device*>(self)->handle_.reset(device);
    if (device == nullptr) static_cast<Device*>(self)->record_error(text_of(message), false);
  };
  wgpu().request_device(adapter.handle, descriptor, capabilities_, shader_checks_, request);
  if (!handle_) fail("the adapter \"{}\" cannot be opened: {}", name_, error_);

  if (wgpu().DeviceHasFeature(handle(), wgpu().subgroups()) == 0) capabilities_.min_subgroup_size = 1;
  timestamps_ = wgpu().DeviceHasFeature(handle(), WGPUFeatureName_TimestampQuery) != 0;
}

// Runs under a lock of wgpu's, so it may only take note.
void Device::record_error(std::string message, bool lost) {
  // The callback for a loss waits for a poll, and until then the loss looks like any other error.
  lost = lost || message.find("device is lost") != std::string::npos;
  const std::lock_guard lock(error_mutex_);
  if (error_.empty() || (lost && !lost_)) error_ = std::move(message);
  lost_ = lost_ || lost;
}

void Device::check_alive() {
  const Handle<WGPUCommandEncoderImpl> unused(wgpu().DeviceCreateCommandEncoder(handle(), nullptr));
  raise_errors("run commands");
}

void Device::lose() { wgpu().DeviceDestroy(handle()); }

void Device::raise_loss() const {
  fail("the device \"{}\" was lost, and stays lost until the process restarts: {}", name_, error_);
}

void Device::give_up(std::string cause) {
  record_error(std::move(cause), true);
  const std::lock_guard lock(error_mutex_);
  raise_loss();
}

void Device::raise_errors(std::string_view doing) {
  const std::lock_guard lock(error_mutex_);
  if (lost_) raise_loss();
  if (!error_.empty()) fail("WebGPU failed to {}: {}", doing, std::exchange(error_, {}));
}

Buffer Device::try_create_buffer(int64_t bytes, Usage usage) {
  WGPUBufferDescriptor descriptor{};
  descriptor.size = bytes;
  descriptor.usage = flags_of(usage);
  const bool is_hosts = usage == Usage::HostStorage;
  if (is_hosts && wgpu().DeviceHasFeature(handle(), wgpu().host_memory()) == 0) {
    fail<OutOfMemory>("\"{}\" cannot read the host's memory through this WebGPU library; use a smaller model", name_);
  }

  // A failed creation still returns a handle, so only an error scope tells.
  bool out_of_memory = false;
  WGPUPopErrorScopeCallbackInfo scope{};
  scope.mode = WGPUCallbackMode_AllowSpontaneous;
  scope.userdata1 = &out_of_memory;
  scope.callback = [](auto, WGPUErrorType type, auto, void* flag, void*) {
    *static_cast<bool*>(flag) = type != WGPUErrorType_NoError;
  };
  wgpu().DevicePushErrorScope(handle(), WGPUErrorFilter_OutOfMemory);
  WGPUBuffer made =
      is_hosts ? wgpu().create_host_buffer(handle(), descriptor) : wgpu().DeviceCreateBuffer(handle(), &descriptor);
  Buffer buffer{
      .handle = Handle<WGPUBufferImpl>(made), .bytes = bytes, .id = next_id_++, .is_in_host_memory = is_hosts};
  wgpu().settle(wgpu().DevicePopErrorScope(handle(), scope));
  {
    // wgpu-native files this under validation.
    const std::lock_guard lock(error_mutex_);
    if (!lost_ && error_.find("Not enough memory left") != std::string::npos) {
      error_.clear();
      out_of_memory = true;
    }
  }
  raise_errors("create a buffer");
  return out_of_memory || made == nullptr ? Buffer{} : std::move(buffer);
}

Buffer Device::create_buffer(int64_t bytes, Usage usage) {
  Buffer buffer = try_create_buffer(bytes, usage);
  if (!buffer.handle)
    fail<OutOfMemory>("\"{}\" is out of memory: {} could not be allocated", name_, format_bytes(bytes));
  return buffer;
}

Pipeline Device::create_pipeline(const std::string& name, const std::string& source,
                                 const std::vector<bool>& writable) {
  // Kernels check every index that comes from data themselves, and bounded loops keep drivers from unrolling.
  const Handle<WGPUShaderModuleImpl> module(wgpu().compile(handle(), name, source, capabilities_, shader_checks_));
  raise_errors(fmt::format("compile {}", name));

  std::vector<WGPUBindGroupLayoutEntry> entries(writable.size() + 1);
  for (uint32_t i = 0; i < entries.size(); ++i) {
    entries[i].binding = i;
    entries[i].visibility = WGPUShaderStage_Compute;
    entries[i].buffer.type = WGPUBufferBindingType_Uniform;
    if (i > 0)
      entries[i].buffer.type = writable[i - 1] ? WGPUBufferBindingType_Storage : WGPUBufferBindingType_ReadOnlyStorage;
  }
  const WGPUBindGroupLayoutDescriptor group{nullptr, view_of(name), entries.size(), entries.data()};
  Pipeline pipeline{
      Handle<WGPUBindGroupLayoutImpl>(wgpu().DeviceCreateBindGroupLayout(handle(), &group)), {}, next_id_++};

  WGPUBindGroupLayout group_layout = pipeline.layout.get();
  const WGPUPipelineLayoutDescriptor groups{nullptr, view_of(name), 1, &group_layout, 0};
  const Handle<WGPUPipelineLayoutImpl> layout(wgpu().DeviceCreatePipelineLayout(handle(), &groups));
  const WGPUComputePipelineDescriptor descriptor{
      nullptr, view_of(name), layout.get(), {nullptr, module.get(), view_of("main"), 0, nullptr}};
  pipeline.handle.reset(wgpu().DeviceCreateComputePipeline(handle(), &descriptor));
  raise_errors(fmt::format("build {}", name));
  return pipeline;
}

BindGroup Device::create_bind_group(const Pipeline& pipeline, std::span<const BufferRange> ranges) {
  std::vector<WGPUBindGroupEntry> entries(ranges.size());
  for (uint32_t i = 0; i < entries.size(); ++i) {
    // wgpu-native aborts on an empty binding.
    if (ranges[i].bytes <= 0) fail("a kernel was given an empty buffer");
    entries[i].binding = i;
    entries[i].buffer = ranges[i].buffer->handle.get();
    entries[i].offset = ranges[i].offset;
    entries[i].size = ranges[i].bytes;
  }
  const WGPUBindGroupDescriptor descriptor{nullptr, {}, pipeline.layout.get(), entries.size(), entries.data()};
  BindGroup group(wgpu().DeviceCreateBindGroup(handle(), &descriptor));
  raise_errors("bind buffers");
  return group;
}

}  // namespace torchwick::gpu
