#pragma once

#include <webgpu.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/capabilities.h"

namespace torchwick::gpu {

// clang-format off
#define TORCHWICK_WEBGPU_FUNCTIONS(X) \
  X(CreateInstance) \
  X(AdapterGetInfo) X(AdapterInfoFreeMembers) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterRequestDevice) \
  X(DeviceGetQueue) X(DeviceHasFeature) X(DevicePushErrorScope) X(DevicePopErrorScope) X(DeviceRelease) \
  X(DeviceDestroy) \
  X(DeviceCreateBuffer) X(BufferDestroy) X(BufferRelease) X(BufferMapAsync) X(BufferGetConstMappedRange) X(BufferUnmap) \
  X(BufferGetMappedRange) \
  X(DeviceCreateShaderModule) X(ShaderModuleRelease) \
  X(DeviceCreateBindGroupLayout) X(BindGroupLayoutRelease) X(DeviceCreatePipelineLayout) X(PipelineLayoutRelease) \
  X(DeviceCreateComputePipeline) X(ComputePipelineRelease) X(DeviceCreateBindGroup) X(BindGroupRelease) \
  X(DeviceCreateQuerySet) X(QuerySetRelease) \
  X(DeviceCreateCommandEncoder) X(CommandEncoderRelease) X(CommandEncoderFinish) X(CommandBufferRelease) \
  X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderResolveQuerySet) X(CommandEncoderBeginComputePass) \
  X(ComputePassEncoderSetPipeline) X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderDispatchWorkgroups) \
  X(ComputePassEncoderEnd) X(ComputePassEncoderRelease) \
  X(QueueWriteBuffer) X(QueueSubmit) X(QueueOnSubmittedWorkDone) X(QueueRelease)
// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared, not evaluated.
#define TORCHWICK_FUNCTION(name) \
  decltype(&wgpu##name) name = reinterpret_cast<decltype(&wgpu##name)>(find_function("wgpu" #name));
// NOLINTEND(bugprone-macro-parentheses)

// Gives a library's function by its name, or null.
using FunctionFinder = std::function<void*(const char* name)>;

class LoadedFunctions {
 public:
  LoadedFunctions(std::string library, FunctionFinder find) : library_(std::move(library)), find_(std::move(find)) {}

  // Throws if the library lacks the function.
  void* find_function(const char* name) const;

 private:
  std::string library_;
  FunctionFinder find_;
};

// Those that a shared library exports. Throws if it cannot be loaded.
LoadedFunctions functions_of_file(const std::filesystem::path& path);

// The standard's functions, and below them what each library does in its own way.
class Library : protected LoadedFunctions {
 public:
  explicit Library(LoadedFunctions functions) : LoadedFunctions(std::move(functions)) {}
  virtual ~Library() = default;

  TORCHWICK_WEBGPU_FUNCTIONS(TORCHWICK_FUNCTION)

  virtual std::vector<WGPUAdapter> adapters() const = 0;
  virtual WGPUFeatureName subgroups() const = 0;
  virtual WGPUFeatureName host_memory() const = 0;
  // Needs that feature. Null if the host has no room.
  virtual WGPUBuffer create_host_buffer(WGPUDevice device, WGPUBufferDescriptor descriptor) const = 0;
  // The best that the kernels can use. `narrowest` is the adapter's narrowest subgroup.
  virtual std::optional<MatrixShape> matrix_shape(WGPUAdapter adapter, int narrowest) const = 0;
  // Adds the library's own options and features, and returns once the callback has run.
  virtual void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor, const Capabilities& capabilities,
                              bool shader_checks, const WGPURequestDeviceCallbackInfo& callback) const = 0;
  virtual WGPUShaderModule compile(WGPUDevice device, std::string_view name, std::string_view source,
                                   const Capabilities& capabilities, bool shader_checks) const = 0;

  // Runs the callbacks of finished work, and does not wait.
  virtual void poll(WGPUDevice device) const = 0;
  // Frees what finished work held, if `poll` does not.
  virtual void collect(WGPUDevice device) const = 0;
  // Runs the callback of a request that needs nothing of the GPU, unless the library has done that at once.
  virtual void settle(WGPUFuture future) const = 0;
  virtual double nanoseconds_a_tick(WGPUQueue queue) const = 0;
};

// They are never destroyed: handles are released until the process ends.
const Library* open_wgpu_native(const std::filesystem::path& path);
const Library* open_dawn(uintptr_t get_proc_address, const std::filesystem::path& shader_cache);

// The one that devices use. It is chosen and loaded on first use.
const Library& wgpu();

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

inline std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length);
}

}  // namespace torchwick::gpu
