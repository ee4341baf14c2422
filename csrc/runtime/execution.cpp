#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>

#include "runtime/runtime.h"
#include "runtime/segments.h"
#include "runtime/session.h"
#include "runtime/timeline.h"

namespace torchwick::runtime {
namespace {

// A bind group takes kilobytes in some drivers, so those of plans that are gone do not wait for the cache to fill.
constexpr uint64_t kBindGroupsASweep = 1024;
// A query set holds 4,096 timestamps.
constexpr size_t kMostTimed = 2048;

}  // namespace

std::shared_ptr<const Executable> Runtime::load(plan::Plan plan) {
  const Session session(*this);
  if (settings_.show_plans) fmt::print(stderr, "{}", describe(plan));
  const Pipelines pipelines = pipelines_for({&plan, 1});

  auto executable = std::make_shared<Executable>();
  executable->id = ++plans_loaded_;
  std::vector<uint32_t> words;
  for (const plan::Dispatch& dispatch : plan.dispatches) {
    executable->steps.push_back({pipelines.at(dispatch.shader.get()), 4 * std::ssize(words),
                                 round_up(4 * std::ssize(dispatch.parameters), 16)});
    words.insert(words.end(), dispatch.parameters.begin(), dispatch.parameters.end());
    words.resize(round_up(std::ssize(words), kBindingAlignment / 4));
  }
  if (!words.empty()) {
    executable->parameters = Block(uniforms_.take(4 * std::ssize(words)).release(), {this, &uniforms_});
    queue_.write(*executable->parameters, 0, std::as_bytes(std::span(words)));
  }
  executable->plan = std::move(plan);
  return executable;
}

void Runtime::run(const Executable& executable, std::span<gpu::Buffer* const> arguments, Submit submit) {
  const Session session(*this);
  std::vector<gpu::Buffer*> with_scratch;
  std::vector<Block> scratch;
  if (!executable.plan.scratch_bytes.empty()) with_scratch.assign(arguments.begin(), arguments.end());
  for (const int64_t bytes : executable.plan.scratch_bytes)
    with_scratch.push_back(scratch.emplace_back(allocate(bytes)).get());
  const std::span<gpu::Buffer* const> buffers = scratch.empty() ? arguments : with_scratch;

  const auto is_segmented = [](const gpu::Buffer* buffer) { return !buffer->segments.empty(); };
  int64_t work = 0;
  for (const plan::Dispatch& dispatch : executable.plan.dispatches) work += work_of(dispatch, buffers);
  const Block room = room_for_far_weights(executable, buffers);
  if (settings_.show_times || timeline().records()) {
    run_timed(executable, buffers);
  } else if (!room && submit == Submit::Early && is_long(executable) && work <= pacer_.budget() &&
             std::ranges::none_of(buffers, is_segmented)) {
    make_room_for(work);
    run_in_batches(executable, buffers);
  } else {
    run_paced(executable, buffers, submit, room.get());
  }
  counters().dispatches += std::ssize(executable.steps);
}

double Runtime::seconds_for(const Executable& executable, std::span<gpu::Buffer* const> arguments) {
  const Session session(*this);
  queue_.wait();
  // The host's clock also counts the turns that other programs take on the GPU.
  if (device_.has_timestamps()) queue_.start_timing(static_cast<int>(executable.steps.size()));
  for (size_t step = 0; step < executable.steps.size(); ++step) queue_.dispatch(launch_of(executable, step, arguments));
  if (device_.has_timestamps()) {
    const std::vector<double> microseconds = queue_.finish_timing();
    return std::accumulate(microseconds.begin(), microseconds.end(), 0.0) / 1e6;
  }
  const auto start = std::chrono::steady_clock::now();
  queue_.wait();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

gpu::Launch Runtime::launch_of(const Executable& executable, size_t step, std::span<gpu::Buffer* const> buffers) {
  const Executable::Step& loaded = executable.steps[step];
  return launch_of(executable, step, buffers,
                   {executable.parameters.get(), loaded.parameters_offset, loaded.parameters_bytes},
                   executable.plan.dispatches[step].workgroups);
}

gpu::Launch Runtime::launch_of(const Executable& executable, size_t step, std::span<gpu::Buffer* const> buffers,
                               const gpu::BufferRange& parameters, int64_t workgroups) {
  const plan::Dispatch& dispatch = executable.plan.dispatches[step];
  const std::shared_ptr<gpu::Pipeline>& pipeline = executable.steps[step].pipeline;

  std::vector<gpu::BufferRange>& ranges = launch_ranges_;
  ranges = {parameters};
  for (const plan::Binding& binding : dispatch.bindings) {
    gpu::Buffer* buffer = binding.buffer == plan::kFaultBuffer ? &queue_.record() : buffers[binding.buffer];
    const int64_t bytes =
        binding.bytes != 0 ? binding.bytes : std::min(buffer->bytes, capabilities().max_binding_bytes);
    ranges.push_back(locate({buffer, binding.offset, bytes}, capabilities()));
    if (!buffer->segments.empty() && ranges.back().bytes < bytes) {
      fail("{}: a window of {} does not fit one buffer; use smaller dimensions", dispatch.shader->name,
           format_bytes(bytes));
    }
  }

  Key& key = launch_key_;
  key.clear();
  key.add(pipeline->id);
  for (const gpu::BufferRange& range : ranges) key.add(range.buffer->id, range.offset, range.bytes);
  const gpu::Pipeline& built = *pipeline;
  const auto make = [&] {
    ++counters().bind_groups_made;
    if (++bind_groups_made_ % kBindGroupsASweep == 0) {
      bind_groups_.erase_if([](const CachedBindGroup& cached) { return cached.user.expired(); });
    }
    return CachedBindGroup{device_.create_bind_group(built, ranges), executable.weak_from_this()};
  };
  const gpu::BindGroup& group = bind_groups_.find_or_make(key.bytes(), make).group;
  return {.pipeline = built,
          .group = group,
          .ranges = ranges,
          .width = static_cast<uint32_t>(std::min(workgroups, plan::kGridWidth)),
          .height = static_cast<uint32_t>(ceil_div(workgroups, plan::kGridWidth)),
          .work = plan::scaled(work_of(dispatch, buffers), workgroups, dispatch.workgroups),
          .may_do_far_less = dispatch.may_do_far_less};
}

void Runtime::update_segments(const plan::Dispatch& dispatch, std::span<gpu::Buffer* const> buffers) {
  for (size_t i = 0; i < dispatch.bindings.size(); ++i) {
    const auto [buffer, offset, bytes] = dispatch.bindings[i];
    if (buffer == plan::kFaultBuffer || buffers[buffer]->segments.empty() || !dispatch.shader->writable[i]) continue;
    repeat_in_neighbours({buffers[buffer], offset, bytes}, capabilities(), queue_);
  }
}

void Runtime::run_timed(const Executable& executable, std::span<gpu::Buffer* const> buffers) {
  if (!device_.has_timestamps()) fail("timing kernels needs timestamps, which \"{}\" lacks", device_.name());
  double total = 0;
  for (size_t first = 0; first < executable.steps.size(); first += kMostTimed) {
    const size_t count = std::min(executable.steps.size() - first, kMostTimed);
    queue_.start_timing(static_cast<int>(count));
    for (size_t step = first; step < first + count; ++step) {
      queue_.dispatch(launch_of(executable, step, buffers));
      update_segments(executable.plan.dispatches[step], buffers);
      if (queue_.unsubmitted_dispatches() >= kLargestBatch || queue_.unsubmitted_work() >= pacer_.budget())
        queue_.submit();
    }
    const std::vector<double> times = queue_.finish_timing();
    const double microseconds = std::accumulate(times.begin(), times.end(), 0.0);
    total += microseconds;
    // The GPU's clock is not the host's, so the kernels are placed end to end before the wait's return.
    const auto now = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch());
    int64_t start = now.count() - static_cast<int64_t>(1000 * microseconds);
    for (size_t i = 0; i < count; ++i) {
      const plan::Dispatch& dispatch = executable.plan.dispatches[first + i];
      if (settings_.show_times) fmt::print(stderr, "{:10.1f} us  {}\n", times[i], describe(dispatch));
      const int64_t end = start + static_cast<int64_t>(1000 * times[i]);
      timeline().add(dispatch.shader->name, std::exchange(start, end), end);
    }
  }
  if (settings_.show_times && executable.steps.size() > 1)
    fmt::print(stderr, "{:10.1f} us  in {} dispatches\n", total, executable.steps.size());
}

}  // namespace torchwick::runtime
