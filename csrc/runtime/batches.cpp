#include <algorithm>
#include <array>
#include <chrono>

#include "base/error.h"
#include "runtime/counters.h"
#include "runtime/runtime.h"

namespace torchwick::runtime {
namespace {

// An idle device should start soon; after that, fewer submissions cost less.
constexpr std::array<size_t, 3> kBatchSizes = {12, 36, 96};

// So much work may be under way, in submissions. More would only hold up Ctrl-C and the end of the process.
constexpr int64_t kBacklog = 4;

// It fits the room that `load` leaves beside the weights.
constexpr int64_t kLargestCopy = 384 * kMiB;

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

int64_t Runtime::work_of(const plan::Dispatch& dispatch, std::span<gpu::Buffer* const> buffers) {
  if (!dispatch.cache) return dispatch.work;
  const gpu::Buffer& cache = *buffers[dispatch.bindings[dispatch.cache->binding].buffer];
  return plan::scaled(dispatch.work, cache.bytes, dispatch.cache->bytes);
}

void Runtime::submit_paced() {
  const int64_t work = queue_.unsubmitted_sure_work();
  if (!pacer_.wants_timing(work)) {
    queue_.submit();
    return queue_.wait_for_backlog(kBacklog * pacer_.budget());
  }
  queue_.wait_for(queue_.submissions());
  const auto start = std::chrono::steady_clock::now();
  queue_.wait();
  pacer_.note(work, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

void Runtime::make_room_for(int64_t work) {
  if (queue_.unsubmitted_work() > 0 && queue_.unsubmitted_work() + work > pacer_.budget()) submit_paced();
}

gpu::Buffer* Runtime::far_weights(const plan::Dispatch& dispatch, std::span<gpu::Buffer* const> buffers) {
  if (!dispatch.scattered_reads || dispatch.shader->writable[*dispatch.scattered_reads]) return nullptr;
  gpu::Buffer* buffer = buffers[dispatch.bindings[*dispatch.scattered_reads].buffer];
  return buffer->is_in_host_memory && buffer->segments.empty() && buffer->bytes <= kLargestCopy ? buffer : nullptr;
}

Block Runtime::room_for_far_weights(const Executable& executable, std::span<gpu::Buffer* const> buffers) {
  int64_t bytes = 0;
  for (const plan::Dispatch& dispatch : executable.plan.dispatches) {
    if (const gpu::Buffer* far = far_weights(dispatch, buffers)) bytes = std::max(bytes, far->bytes);
  }
  try {
    return bytes > 0 ? allocate(bytes) : Block();
  } catch (const OutOfMemory&) {
    return {};
  }
}

void Runtime::run_paced(const Executable& executable, std::span<gpu::Buffer* const> given, Submit submit,
                        gpu::Buffer* room) {
  std::vector<gpu::Buffer*> with_copy;
  const gpu::Buffer* copied = nullptr;
  for (size_t step = 0; step < executable.steps.size(); ++step) {
    const plan::Dispatch& dispatch = executable.plan.dispatches[step];
    // Matmuls that follow each other may share their weights.
    gpu::Buffer* far = room != nullptr ? far_weights(dispatch, given) : nullptr;
    if (far != nullptr && far != copied) {
      queue_.copy({far, 0, far->bytes}, *room, 0);
      with_copy.assign(given.begin(), given.end());
      std::ranges::replace(with_copy, far, room);
    }
    copied = far;
    const std::span<gpu::Buffer* const> buffers = far != nullptr ? with_copy : given;

    const int64_t work = work_of(dispatch, buffers);
    make_room_for(work);
    if (work > pacer_.budget() && dispatch.workgroups > 1) {
      run_in_parts(executable, step, buffers);
    } else {
      queue_.dispatch(launch_of(executable, step, buffers));
    }
    update_segments(dispatch, buffers);
    const size_t batch = submit == Submit::Later ? kLargestBatch : batch_size(queue_.submissions_in_flight());
    if (queue_.unsubmitted_dispatches() >= batch) submit_paced();
  }
}

// No workgroup depends on another, so running a few at a time changes no result.
void Runtime::run_in_parts(const Executable& executable, size_t step, std::span<gpu::Buffer* const> buffers) {
  const plan::Dispatch& dispatch = executable.plan.dispatches[step];
  const int64_t work_each = std::max<int64_t>(work_of(dispatch, buffers) / dispatch.workgroups, 1);
  const int64_t bytes = executable.steps[step].parameters_bytes;
  const Block block(uniforms_.take(bytes).release(), {this, &uniforms_});
  std::vector<uint32_t> parameters = dispatch.parameters;
  for (int64_t first = 0; first < dispatch.workgroups;) {
    if (first > 0) submit_paced();
    const int64_t count = std::clamp<int64_t>(pacer_.budget() / work_each, 1, dispatch.workgroups - first);
    parameters.end()[-2] = static_cast<uint32_t>(first);
    first += count;
    parameters.back() = static_cast<uint32_t>(first);
    queue_.write(*block, 0, std::as_bytes(std::span(parameters)));
    queue_.dispatch(launch_of(executable, step, buffers, {block.get(), 0, bytes}, count));
  }
}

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
    spare_for(batch) = queue_.finish_for_later(encoder);
  }
}

}  // namespace torchwick::runtime
