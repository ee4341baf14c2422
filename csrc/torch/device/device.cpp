#include "torch/device/device.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <unordered_set>

#include "runtime/devices.h"
#include "torch/device/generator.h"
#include "torch/device/profiler.h"
#include "torch/dispatch/autocast.h"
#include "torch/dispatch/fallback.h"
#include "torch/dispatch/registry.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

using Clock = std::chrono::steady_clock;

bool is_idle(c10::DeviceIndex index) {
  runtime::Runtime* runtime = runtime::device_if_open(index);
  return runtime == nullptr || runtime->is_idle();
}

// Uploads are staged anyway, so pinned memory is ordinary memory that is only remembered as pinned.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  bool holds(const void* data) {
    const std::lock_guard lock(mutex_);
    return pinned_.contains(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex_);
    if (data != nullptr) pinned_.insert(data);
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override { return false; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* data) {
    // In a forked child, the lock may be held by a thread that the child does not have.
    if (!runtime::Runtime::is_forked()) {
      const std::lock_guard lock(instance().mutex_);
      instance().pinned_.erase(data);
    }
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> pinned_;
};

// A device has one stream, so an event is over when the device is idle. A timed one waits, and reads the host's clock.
struct Event {
  c10::DeviceIndex device;
  Clock::time_point time;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kWebGpu; }
  // Autograd starts a thread for each device that it is told of, and then refuses to run in a forked child. So it is
  // told of none until one is in use. `_patches/torch.py` lets a backward pass do without those threads.
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(gave_stream_ || !runtime::open_devices().empty() ? runtime::device_count()
                                                                                          : 0);
  }
  c10::Device getDevice() const override { return {kWebGpu, current_device()}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device() = device.index(); }

  void setDevice(c10::Device device) const override {
    if (device.index() > 0) runtime::check_device_index(device.index());
    if (device.has_index()) uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    gave_stream_ = true;
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream& stream) const override { return is_idle(stream.device_index()); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream.device_index()); }
  void synchronizeDevice(const c10::DeviceIndex index) const override { synchronize(index); }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*index*/,
              const c10::EventFlag flag) const override {
    if (flag != c10::EventFlag::PYTORCH_DEFAULT) synchronize(stream.device_index());
    destroyEvent(*event, -1);
    *event = new Event{stream.device_index(), Clock::now()};
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    return event == nullptr || is_idle(static_cast<Event*>(event)->device);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronize(static_cast<Event*>(event)->device);
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*index*/) const override {
    return std::chrono::duration<double, std::milli>(static_cast<Event*>(end)->time - static_cast<Event*>(start)->time)
        .count();
  }

 private:
  mutable std::atomic<bool> gave_stream_ = false;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return runtime::device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return runtime::device_if_open(index) != nullptr; }
  c10::DeviceIndex deviceCount() const override { return static_cast<c10::DeviceIndex>(runtime::device_count()); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  // Where CUDA works too, some versions of torch pin through it.
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().holds(data) ||
           (at::hasCUDA() && at::globalContext().isPinnedPtr(data, at::kCUDA));
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, static_cast<int64_t>(bytes));
  }
};

}  // namespace

void synchronize(c10::DeviceIndex index) {
  if (runtime::Runtime* runtime = runtime::device_if_open(index < 0 ? current_device() : index)) {
    with_torch_errors([&] { runtime->synchronize(); });
  }
}

void register_device() {
  c10::SetAllocator(kWebGpu, device_allocator());
  c10::impl::DeviceGuardImplRegistrar(kWebGpu, new Guard);
  at::setHostAllocator(kWebGpu, &PinnedAllocator::instance());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Until then, torch calls no memory pinned, not even what it has just pinned through CUDA. This opens no device.
  at::globalContext().lazyInitDevice(kWebGpu);
  register_cpu_fallback();
  register_autocast();
  register_profiler();

  auto* ops = new Registry;
  for (auto* define : {define_tensor_ops,
                       define_copy_ops,
                       define_factory_ops,
                       define_pointwise_ops,
                       define_activation_ops,
                       define_reduction_ops,
                       define_normalization_ops,
                       define_sorting_ops,
                       define_indexing_ops,
                       define_shape_ops,
                       define_matmul_ops,
                       define_attention_ops,
                       define_expert_ops,
                       define_linear_attention_ops,
                       define_random_ops,
                       define_function_ops,
                       define_loss_ops,
                       define_softmax_ops,
                       define_scan_ops,
                       define_selection_ops,
                       define_scatter_ops,
                       define_padding_ops,
                       define_pooling_ops,
                       define_interpolation_ops,
                       define_convolution_ops,
                       define_optimizer_ops,
                       define_recurrent_ops,
                       define_grid_sample_ops,
                       define_box_ops,
                       define_deformable_convolution_ops,
                       define_fft_ops,
                       define_linear_system_ops,
                       define_complex_pointwise_ops,
                       define_complex_linear_ops}) {
    define(*ops);
  }
}

}  // namespace torchwick::backend
