#include "torch/trace.h"

#include "torch/errors.h"

namespace torchwick::backend {
namespace {

thread_local Trace* active_trace = nullptr;

}  // namespace

Trace::Trace() { active_trace = this; }

Trace::~Trace() { active_trace = nullptr; }

Trace* Trace::active() { return active_trace; }

ir::BufferId Trace::add_buffer(int64_t bytes, c10::Device device) {
  TORCH_CHECK(device_.value_or(device) == device, "a compiled graph must keep to one device, but this one uses ",
              device_.value_or(device), " and ", device);
  device_ = device;
  return graph_.add_buffer(bytes, false);
}

ir::BufferId Trace::add_input(const Allocation& allocation, c10::Device device) {
  const auto [entry, added] = inputs_.try_emplace(&allocation);
  if (added) {
    entry->second = add_buffer(allocation.bytes, device);
    graph_.buffers[entry->second].external = true;
  }
  return entry->second;
}

ir::BufferId Trace::buffer_of(const Allocation& allocation) const {
  if (!allocation.block) return allocation.traced;
  const auto found = inputs_.find(&allocation);
  if (found == inputs_.end()) throw NotRecordable();
  return found->second;
}

}  // namespace torchwick::backend
