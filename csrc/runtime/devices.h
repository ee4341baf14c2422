#pragma once

#include <vector>

#include "gpu/library_choice.h"
#include "gpu/memory_size.h"
#include "runtime/runtime.h"

// The process's devices. Nothing here touches WebGPU until it is first called.
namespace torchwick::runtime {

using gpu::Adapter;
using gpu::core_capabilities;
using gpu::is_built_with_dawn;
using gpu::library_choice;
using gpu::name_of;
using gpu::set_library_files;
using Mishap = gpu::Queue::Mishap;

// The adapter behind each device index, with the capabilities that the settings leave it. Throws if there is none.
const std::vector<Adapter>& device_adapters();
// Zero where `device_adapters` would throw.
int device_count() noexcept;

constexpr int kMostDevices = 16;
void check_device_index(int index);

// Opens the device on first use. It is never closed: releasing one at exit can wait for ever.
Runtime& open_device(int index);
Runtime* device_if_open(int index);
std::vector<Runtime*> open_devices();

// Within TORCHWICK_MEMORY_LIMIT. It does not open the device.
gpu::MemorySize memory_size(int index);

// To be called in the child after a fork.
void after_fork();

}  // namespace torchwick::runtime
