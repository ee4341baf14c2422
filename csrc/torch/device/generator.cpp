#include "torch/device/generator.h"

#include <ATen/EmptyTensor.h>

#include <cstring>
#include <vector>

#include "runtime/devices.h"
#include "torch/capture/trace.h"
#include "torch/device/storage.h"
#include "torch/errors.h"

namespace torchwick::backend {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index, RandomStream stream = {c10::default_rng_seed_val, 0})
      : c10::GeneratorImpl({kWebGpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), stream_(stream) {}

  void set_current_seed(uint64_t seed) override { stream_ = {seed, 0}; }
  uint64_t current_seed() const override { return stream_.seed; }
  void set_offset(uint64_t offset) override { stream_.offset = offset; }
  uint64_t get_offset() const override { return stream_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return stream_.seed;
  }

  // Users store this in checkpoints: the seed and then the offset, 8 bytes each.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof stream_}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &stream_, sizeof stream_);
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof stream_, "a webgpu generator's state has ", sizeof stream_, " bytes, not ",
                state.numel());
    std::memcpy(&stream_, state.data(), sizeof stream_);
  }

 private:
  Generator* clone_impl() const override { return new Generator(device_.index(), stream_); }

  RandomStream stream_;
};

std::vector<at::Generator>& default_generators() {
  static auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (c10::DeviceIndex index = 0; index < runtime::kMostDevices; ++index)
      made->emplace_back(new_generator(index)).seed();
    return made;
  }();
  return *generators;
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(index < 0 ? current_device() : index);
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  return default_generators().at(index < 0 ? current_device() : index);
}

void seed_default_generators(uint64_t seed) {
  for (at::Generator& generator : default_generators()) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

RandomStream reserve_random(const std::optional<at::Generator>& generator, c10::Device device, int64_t count) {
  // A plan would draw the same numbers on every run.
  if (Trace::active() != nullptr) throw NotRecordable("it draws random numbers");
  at::Generator chosen = generator && generator->defined() ? *generator : default_generator(device.index());
  TORCH_CHECK(chosen.device().type() == kWebGpu, "Expected a 'webgpu' device type for generator but found '",
              chosen.device().type(), "'");
  const std::lock_guard lock(chosen.mutex());
  const RandomStream stream{chosen.current_seed(), chosen.get_offset()};
  chosen.set_offset(stream.offset + count);
  return stream;
}

void return_unused_random(c10::Device device, RandomStream reserved, int64_t count, int64_t used) {
  at::Generator generator = default_generator(device.index());
  const std::lock_guard lock(generator.mutex());
  const bool is_last = generator.current_seed() == reserved.seed && generator.get_offset() == reserved.offset + count;
  if (is_last) generator.set_offset(reserved.offset + used);
}

}  // namespace torchwick::backend
