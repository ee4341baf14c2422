#include <algorithm>
#include <array>

#include "runtime/counters.h"
#include "runtime/runtime.h"

namespace torchwick::runtime {
namespace {

// An idle device should start soon; after that, fewer submissions cost less.
constexpr std::array<size_t, 3> kBatchSizes = {12, 36, 96};

struct Batch {
  size_t first;
  size_t end;
  Key key;
};

// Ids are never reused, so commands for a buffer that has been destroyed are never found.
Batch batch_of(const Executable& executable, size_t first, size_t size, std::span<gpu::Buffer* const> buffers) {
  Batch batch{first, std::min(first + size, executable.steps.size()), {}};
  batch.key.add(executable.id, first);
  for (size_t step = first; step < batch.end; ++step) {
    for (const plan::Binding& binding : executable.plan.dispatches[step].bindings) {
      if (binding.buffer != plan::kFaultBuffer) batch.key.add(buffers[binding.buffer]->id);
    }
  }
  return batch;
}

}  // namespace

size_t Runtime::batch_size(size_t earlier_batches) {
  return kBatchSizes[std::min(earlier_batches, kBatchSizes.size() - 1)];
}

bool Runtime::is_long(const Executable& executable) { return executable.steps.size() > batch_size(0) + batch_size(1); }

// The host encodes a decode step little faster than a GPU runs it. So a batch that comes back with the same buffers is
// encoded for its next turn while the device works on this one, and that turn only has to submit it.
void Runtime::run_in_batches(const Executable& executable, std::span<gpu::Buffer* const> buffers) {
  const auto spare_for = [&](const Batch& batch) -> gpu::Commands& {
    return spare_commands_.find_or_make(batch.key.bytes(), [] { return gpu::Commands(); });
  };
  std::vector<Batch> recurring;
  for (size_t first = 0, number = 0; first < executable.steps.size(); first += batch_size(number++)) {
    Batch batch = batch_of(executable, first, batch_size(number), buffers);
    const bool recurs = spare_commands_.find(batch.key.bytes()) != nullptr;
    if (gpu::Commands spare = std::move(spare_for(batch))) {
      queue_.submit(std::move(spare));
      counters().encoded_ahead += static_cast<int64_t>(batch.end - first);
    } else {
      for (size_t step = first; step < batch.end; ++step) queue_.dispatch(launch_of(executable, step, buffers));
      queue_.submit();
    }
    if (recurs) recurring.push_back(std::move(batch));
  }

  for (const Batch& batch : recurring) {
    gpu::Encoder encoder(device_);
    for (size_t step = batch.first; step < batch.end; ++step) encoder.dispatch(launch_of(executable, step, buffers));
    spare_for(batch) = encoder.finish();
  }
}

}  // namespace torchwick::runtime
