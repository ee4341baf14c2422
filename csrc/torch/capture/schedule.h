#pragma once

#include <map>
#include <vector>

#include "torch/capture/trace.h"

namespace torchwick::backend {

// A trace's nodes, cut into stages wherever the host has work, and sorted by their devices.
struct Schedule {
  struct Stage {
    std::map<c10::DeviceIndex, std::vector<ir::Node>> nodes;
    // What follows the nodes: one function, or any number of copies from one device to one other.
    std::vector<HostCall> calls;
    bool pauses = false;
  };

  std::vector<Stage> stages;
  // By buffer.
  std::vector<c10::DeviceIndex> devices;
};

// Takes the trace's nodes and calls. A node that is tied to no tensor goes to `home`.
Schedule schedule_of(Trace& trace, c10::Device home);

}  // namespace torchwick::backend
