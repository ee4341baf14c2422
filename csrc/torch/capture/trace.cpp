#include "torch/capture/trace.h"

#include "torch/errors.h"

namespace torchwick::backend {
namespace {

thread_local Trace* active_trace = nullptr;

}  // namespace

Trace::Trace(Unknown unknown) : unknown_(unknown) {
  if (active_trace != nullptr) throw NotRecordable("it records a plan of its own");
  active_trace = this;
}

Trace::~Trace() { active_trace = nullptr; }

Trace* Trace::active() { return active_trace; }

ir::BufferId Trace::add_buffer(const Allocation& allocation, c10::Device device, bool external) {
  device_ = device_.value_or(device);
  TORCH_CHECK(captures() || device_ == device, "a compiled graph must keep to one device, but this one uses ",
              device_.value_or(device), " and ", device);
  const ir::BufferId buffer = graph_.add_buffer(allocation.stored_bytes(), external, allocation.format);
  devices_.emplace(buffer, device);
  return buffers_[allocation.address] = buffer;
}

void Trace::stand_in_for(const Allocation& allocation, c10::Device device) {
  // Quantised blocks are one buffer, whichever dtype they stand for.
  if (allocation.lender && allocation.format != nullptr) {
    const ir::BufferId lent = buffer_of(allocation.lender);
    buffers_[allocation.address] = lent;
  } else {
    add_buffer(allocation, device, false);
  }
}

ir::BufferId Trace::add_input(const c10::Storage& storage) {
  if (const auto found = buffers_.find(storage.data()); found != buffers_.end()) return found->second;
  const Allocation& allocation = *allocation_of(storage);
  check_has_memory(allocation);
  inputs_.push_back(storage);
  return add_buffer(allocation, storage.device(), true);
}

ir::BufferId Trace::buffer_of(const c10::Storage& storage) {
  if (unknown_ == Unknown::Refuse && !buffers_.contains(storage.data()))
    throw NotRecordable("an op uses a tensor that is not an input");
  return add_input(storage);
}

}  // namespace torchwick::backend
