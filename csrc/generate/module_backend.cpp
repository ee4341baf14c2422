#include "generate/module_backend.h"

#include <utility>

#include "generate/saved_model.h"
#include "runtime/devices.h"

namespace torchwick::generate {

ModuleBackend::ModuleBackend(runtime::Instance& target, runtime::Instance* drafter, Trace trace)
    : target_(target), drafter_(drafter), trace_(std::move(trace)) {}

runtime::Instance& ModuleBackend::instance_for(const PlanKey& key) const {
  return key.of_drafter ? *drafter_ : target_;
}

// While a step has not been read back, the device has that to work on.
runtime::Submit ModuleBackend::when() const { return reads_.empty() ? runtime::Submit::Early : runtime::Submit::Later; }

void ModuleBackend::prepare(const PlanKey& key, size_t input_bytes) {
  if (!instance_for(key).has(key.name())) {
    if (!trace_) fail<Unsaved>("the module has no plan {}", key.name());
    trace_(key, input_bytes);
  }
  instance_for(key).prepare(key.name(), key.use);
}

void ModuleBackend::run(const PlanKey& key, std::span<const std::byte> input) {
  const std::string name = key.name();
  if (!instance_for(key).has(name)) prepare(key, input.size());
  instance_for(key).run(name, input, key.kind == PlanKind::Prefill ? runtime::Submit::Early : when(), key.use);
}

void ModuleBackend::resume() { target_.resume(when()); }

void ModuleBackend::write(std::string_view buffer, int64_t offset, std::span<const std::byte> data) {
  target_.runtime().upload(*target_.bound(buffer).memory, offset, data);
}

void ModuleBackend::copy_row(std::string_view buffer, int32_t rows, int32_t from, int32_t to) {
  const runtime::Instance::Bound& bound = target_.bound(buffer);
  const int64_t bytes = bound.type.bytes / rows;
  runtime::open_device(bound.device).copy({bound.memory, from * bytes, bytes}, *bound.memory, to * bytes);
}

void ModuleBackend::start_read(std::string_view buffer, int64_t bytes) {
  reads_.push_back(target_.runtime().start_download(*target_.bound(buffer).memory, bytes));
}

void ModuleBackend::finish_read(std::span<std::byte> to) {
  runtime::PendingDownload first = std::move(reads_.front());
  reads_.pop_front();
  // The device goes on to whatever has been queued since, and does not wait for the host.
  target_.runtime().flush();
  target_.runtime().finish_download(std::move(first), to);
}

void ModuleBackend::synchronize() { target_.runtime().synchronize(); }

void ModuleBackend::abandon() {
  reads_.clear();
  target_.abandon();
}

}  // namespace torchwick::generate
