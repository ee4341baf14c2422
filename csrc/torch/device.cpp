#include "torch/device.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "runtime/devices.h"
#include "torch/autocast.h"
#include "torch/errors.h"
#include "torch/fallback.h"
#include "torch/generator.h"
#include "torch/profiler.h"
#include "torch/registry.h"

namespace torchwick::backend {
namespace {

using Clock = std::chrono::steady_clock;

bool is_idle(c10::DeviceIndex index) {
  runtime::Runtime* runtime = runtime::device_if_open(index);
  return runtime == nullptr || runtime->is_idle();
}

// torch calls an accelerator's host allocator without checking that there is one.
struct PlainHostAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override { return c10::GetCPUAllocator()->allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override { return false; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

// A device has one stream, so an event is over when the device is idle. A timed one waits, and reads the host's clock.
struct Event {
  c10::DeviceIndex device;
  Clock::time_point time;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kWebGpu; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(runtime::device_count());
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
    if (flag == c10::EventFlag::BACKEND_DEFAULT) synchronize(stream.device_index());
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
  // Uploads are staged anyway, so pinning has nothing to gain.
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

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
  at::setHostAllocator(kWebGpu, new PlainHostAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_cpu_fallback();
  register_autocast();
  register_profiler();

  auto* ops = new Registry;
  for (auto* define : {define_tensor_ops,     define_copy_ops,      define_factory_ops,       define_pointwise_ops,
                       define_activation_ops, define_reduction_ops, define_normalization_ops, define_sorting_ops,
                       define_indexing_ops,   define_shape_ops,     define_matmul_ops,        define_attention_ops,
                       define_expert_ops,     define_random_ops,    define_function_ops,      define_loss_ops,
                       define_softmax_ops,    define_scan_ops,      define_selection_ops,     define_scatter_ops,
                       define_padding_ops,    define_pooling_ops,   define_interpolation_ops, define_convolution_ops,
                       define_optimizer_ops,  define_recurrent_ops}) {
    define(*ops);
  }
}

}  // namespace torchwick::backend
