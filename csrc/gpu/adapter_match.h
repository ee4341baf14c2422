#pragma once

#include <string>
#include <vector>

#include "gpu/adapter.h"

namespace torchwick::gpu {

// wgpu-native's list, with Dawn's adapter in place of each that `choose_adapters` picks for `wanted`. The order and the
// names stay, so that TORCHWICK_ADAPTER means the same. Throws the reason if Dawn would gain nothing or lose a device.
std::vector<Adapter> with_dawns_adapters(const std::vector<Adapter>& of_wgpu, const std::vector<Adapter>& of_dawn,
                                         const std::string& wanted);

}  // namespace torchwick::gpu
