#include "torch/capture/schedule.h"

#include <algorithm>
#include <utility>

namespace torchwick::backend {
namespace {

constexpr c10::DeviceIndex kUnknown = -1;

// A node keeps to one device, so an op's own temporaries are where the tensors of their nodes are.
std::vector<c10::DeviceIndex> devices_of_buffers(Trace& trace, c10::Device home) {
  std::vector<c10::DeviceIndex> devices(trace.graph().buffers.size(), kUnknown);
  bool may_spread = false;
  for (const auto& [buffer, device] : trace.devices()) {
    devices[buffer] = device.index();
    may_spread |= device != home;
  }
  while (std::exchange(may_spread, false)) {
    for (const ir::Node& node : trace.graph().nodes) {
      std::vector<ir::BufferId> buffers = node.reads();
      std::ranges::copy(node.writes(), std::back_inserter(buffers));
      c10::DeviceIndex known = kUnknown;
      for (const ir::BufferId buffer : buffers) known = std::max(known, devices[buffer]);
      for (const ir::BufferId buffer : buffers) may_spread |= std::exchange(devices[buffer], known) != known;
    }
  }
  std::ranges::replace(devices, kUnknown, home.index());
  return devices;
}

}  // namespace

// Copies in a row between the same two devices end one stage together. Of the nodes between them, the sender's move up
// into that stage, and all others stay behind it. Neither kind can depend on the other, since that would take a copy.
Schedule schedule_of(Trace& trace, c10::Device home) {
  Schedule schedule{.stages = {{}}, .devices = devices_of_buffers(trace, home)};
  auto& stages = schedule.stages;
  const auto route_of = [&](const HostCall& call) {
    return std::pair(schedule.devices[call.input.buffer], schedule.devices[call.output.buffer]);
  };
  std::vector<ir::Node>& nodes = trace.graph().nodes;
  size_t taken = 0;
  const auto take_nodes = [&](size_t end, c10::DeviceIndex moved_up) {
    for (; taken < end; ++taken) {
      const c10::DeviceIndex device = schedule.devices[nodes[taken].writes()[0]];
      stages[stages.size() - (device == moved_up ? 2 : 1)].nodes[device].push_back(std::move(nodes[taken]));
    }
  };

  for (HostCall& call : trace.host_calls()) {
    if (call.is_pause) {
      take_nodes(call.nodes_before, kUnknown);
      stages.back().pauses = true;
      stages.emplace_back();
      continue;
    }
    const bool follows_call = stages.size() > 1 && !stages[stages.size() - 2].pauses;
    const HostCall* before = follows_call ? &stages[stages.size() - 2].calls.back() : nullptr;
    const bool joins = before != nullptr && !before->function && !call.function && route_of(*before) == route_of(call);
    take_nodes(call.nodes_before, joins ? route_of(call).first : kUnknown);
    if (!joins) stages.emplace_back();
    stages[stages.size() - 2].calls.push_back(std::move(call));
  }
  take_nodes(nodes.size(), kUnknown);
  return schedule;
}

}  // namespace torchwick::backend
