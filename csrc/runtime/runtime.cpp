#include "runtime/runtime.h"

#include <atomic>

#include "runtime/session.h"

namespace torchwick::runtime {
namespace {

std::atomic<bool> forked = false;

}  // namespace

void Runtime::note_fork() { forked = true; }

bool Runtime::is_forked() { return forked; }

void GiveBack::operator()(gpu::Buffer* buffer) const {
  // In a forked child, the lock may be held by a thread that the child does not have.
  if (pool == nullptr || forked) return;
  const std::lock_guard lock(runtime->mutex_);
  pool->give_back(std::unique_ptr<gpu::Buffer>(buffer));
}

Runtime::Runtime(const gpu::Adapter& adapter, const Settings& settings)
    : settings_(settings),
      device_(adapter, settings),
      queue_(device_, settings),
      tensors_(device_, queue_, gpu::Usage::Storage, settings.memory_limit, &adapter),
      host_tensors_(device_, queue_, gpu::Usage::HostStorage),
      uniforms_(device_, queue_, gpu::Usage::Uniform),
      readbacks_(device_, queue_, gpu::Usage::Readback),
      pacer_(adapter.capabilities.kind) {}

Block Runtime::allocate(int64_t bytes) {
  const Session session(*this);
  return {tensors_.take(bytes).release(), {this, &tensors_}};
}

Block Runtime::allocate_in_host_memory(int64_t bytes) {
  const Session session(*this);
  return {host_tensors_.take(bytes).release(), {this, &host_tensors_}};
}

void Runtime::flush() {
  const Session session(*this);
  queue_.submit();
}

void Runtime::synchronize() {
  const Session session(*this);
  if (!queue_.is_verified()) read_back({});
}

bool Runtime::is_idle() {
  const Session session(*this);
  return queue_.is_idle();
}

MemoryUse Runtime::memory_use() {
  const Session session(*this);
  return tensors_.use();
}

void Runtime::reset_memory_peaks() {
  const Session session(*this);
  tensors_.reset_peaks();
}

void Runtime::lose_device() {
  const Session session(*this);
  device_.lose();
}

void Runtime::plan_mishap(gpu::Queue::Mishap mishap) {
  const Session session(*this);
  queue_.plan_mishap(mishap);
}

void Runtime::pretend_speed(double speed) {
  const Session session(*this);
  pacer_.pretend_speed(speed);
}

void Runtime::release_idle_memory() {
  const Session session(*this);
  spare_commands_.clear();
  bind_groups_.clear();
  staging_ = {};
  upload_staging_.clear();
  uniforms_.release_idle();
  host_tensors_.release_idle();
  tensors_.release_idle();
}

}  // namespace torchwick::runtime
