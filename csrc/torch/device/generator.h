#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

namespace torchwick::backend {

// Random numbers are a function of a seed and a counter.
struct RandomStream {
  uint64_t seed;
  uint64_t offset;
};

at::Generator new_generator(c10::DeviceIndex index);
// Opens no adapter, so that seeding is free for programs that never use the device.
const at::Generator& default_generator(c10::DeviceIndex index);
void seed_default_generators(uint64_t seed);

// Takes the next `count` counters from `generator`, or from the device's default.
RandomStream reserve_random(const std::optional<at::Generator>& generator, c10::Device device, int64_t count);
// Gives the default generator back all but the first `used` of a reservation, unless another has followed it.
void return_unused_random(c10::Device device, RandomStream reserved, int64_t count, int64_t used);

}  // namespace torchwick::backend
