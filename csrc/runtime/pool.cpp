#include "runtime/pool.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "gpu/memory_size.h"
#include "runtime/segments.h"

namespace torchwick::runtime {
namespace {

// The pool holds this much beyond the most that was ever in use, until that proves too little.
constexpr int64_t kSlack = 64 * kMiB;
constexpr int64_t kMostLearnedSlack = 4096 * kMiB;
constexpr size_t kRememberedDrops = 1024;

// As many of the widest elements as a kernel can index.
constexpr int64_t kLargestMemory = int64_t{8} << 31;

constexpr std::string_view kWaysOut =
    "use a shorter text or a smaller batch, or load the model with `quantize` or a lower `max_memory`";

// Coarse for small buffers, so that growing tensors find one; fine for large ones, so that weights waste little.
int64_t size_class(int64_t bytes) {
  return round_up(bytes, std::clamp<int64_t>(next_power_of_two(bytes) / 8, 512, 64 * kKiB));
}

bool serves(int64_t buffer_bytes, int64_t size) { return size <= buffer_bytes && buffer_bytes <= size + size / 8; }

}  // namespace

std::unique_ptr<gpu::Buffer> Pool::take(int64_t bytes) {
  if (bytes > kLargestMemory) {
    fail<OutOfMemory>(
        "out of memory: {} bytes are more than the {} that one tensor can hold; use a smaller dtype or split it", bytes,
        format_bytes(kLargestMemory));
  }
  // Kernels are compiled for one buffer or for segments, by the size that was asked for.
  const int64_t one_buffer = device_.capabilities().max_buffer_bytes;
  const int64_t largest = bytes > one_buffer ? INT64_MAX : one_buffer;
  const int64_t size = std::min(size_class(bytes), largest);

  std::unique_ptr<gpu::Buffer> buffer;
  if (const auto fit = idle_.lower_bound({size, 0});
      fit != idle_.end() && serves(fit->first.first, size) && fit->first.first <= largest) {
    buffer = std::move(fit->second.buffer);
    idle_.erase(fit);
  } else {
    buffer = create(size);
  }
  use_.allocated += buffer->bytes;
  use_.peak_allocated = std::max(use_.peak_allocated, use_.allocated);
  high_water_ = std::max(high_water_, use_.allocated);
  return buffer;
}

std::unique_ptr<gpu::Buffer> Pool::create(int64_t bytes) {
  if (use_.allocated + bytes > budget_) {
    fail<OutOfMemory>("out of memory: {} more, with {} in use, would pass the {} of TORCHWICK_MEMORY_LIMIT; {}",
                      format_bytes(bytes), format_bytes(use_.allocated), format_bytes(budget_), kWaysOut);
  }
  const auto most_reserved = [&] {
    return std::min(std::max(high_water_, use_.allocated + bytes) + kSlack + learned_slack_, budget_);
  };
  if (use_.reserved + bytes > most_reserved()) learn_if_dropped(bytes);
  const int64_t bound = most_reserved();
  // Each shrinking may force a submission, so it makes room for more than this one buffer.
  if (use_.reserved + bytes > bound) shrink_to(bound - bytes - kSlack / 2);

  const auto try_create = [&] {
    const bool fits = bytes <= device_.capabilities().max_buffer_bytes;
    return fits ? device_.try_create_buffer(bytes, usage_) : try_create_segments(device_, bytes, usage_);
  };
  gpu::Buffer buffer = try_create();
  if (buffer.bytes == 0) {
    release_idle();
    buffer = try_create();
  }
  if (buffer.bytes == 0 && usage_ == gpu::Usage::HostStorage) {
    fail<OutOfMemory>("\"{}\" is given no more of the host's memory than {}; use a smaller quantisation",
                      device_.name(), format_bytes(use_.allocated));
  }
  if (buffer.bytes == 0) {
    fail<OutOfMemory>("\"{}\" is out of memory: {} more could not be allocated, with {} in use; {}", device_.name(),
                      format_bytes(bytes), format_bytes(use_.allocated), kWaysOut);
  }
  use_.reserved += bytes;
  use_.peak_reserved = std::max(use_.peak_reserved, use_.reserved);
  return std::make_unique<gpu::Buffer>(std::move(buffer));
}

// A step whose layers differ in size would otherwise destroy each one's buffers to make the next one's, and making a
// buffer takes longer than most kernels. A size that never comes back, as of a growing cache, earns no room.
void Pool::learn_if_dropped(int64_t bytes) {
  const auto dropped = std::ranges::find_if(dropped_, [&](int64_t each) { return serves(each, bytes); });
  if (adapter_ == nullptr || dropped == dropped_.end() || learned_slack_ + bytes > kMostLearnedSlack) return;
  dropped_.erase(dropped);
  // Some drivers would move other buffers into the host's memory, and not refuse.
  const std::optional<gpu::MemorySize> memory = gpu::memory_size(*adapter_);
  const bool has_room = memory ? std::min(memory->free, memory->total - use_.reserved) - bytes > memory->total / 8
                               : learned_slack_ + bytes <= 8 * kSlack;
  if (has_room) learned_slack_ += bytes;
}

void Pool::give_back(std::unique_ptr<gpu::Buffer> buffer) {
  const std::pair key(buffer->bytes, buffer->id);
  use_.allocated -= buffer->bytes;
  idle_.emplace(key, Idle{std::move(buffer), clock_++});
}

// Those idle for longest go first.
void Pool::shrink_to(int64_t reserved) {
  if (use_.reserved <= reserved) return;
  // A submission may wait, and so let the host's signal handlers use the pool. It must not come in the loop below.
  if (std::ranges::any_of(idle_, [&](const auto& entry) { return queue_.has_unsubmitted_use(*entry.second.buffer); })) {
    queue_.submit();
  }
  std::vector<decltype(idle_)::iterator> entries;
  for (auto entry = idle_.begin(); entry != idle_.end(); ++entry) entries.push_back(entry);
  std::ranges::sort(entries, {}, [](const auto& entry) { return entry->second.since; });
  for (const auto& entry : entries) {
    if (use_.reserved <= reserved) return;
    use_.reserved -= entry->second.buffer->bytes;
    dropped_.push_front(entry->second.buffer->bytes);
    if (dropped_.size() > kRememberedDrops) dropped_.pop_back();
    idle_.erase(entry);
  }
}

void Pool::release_idle() {
  shrink_to(0);
  high_water_ = use_.allocated;
  dropped_.clear();
  learned_slack_ = 0;
  // wgpu frees a destroyed buffer once it knows that the GPU is done with it.
  queue_.wait();
}

void Pool::reset_peaks() {
  use_.peak_allocated = use_.allocated;
  use_.peak_reserved = use_.reserved;
}

}  // namespace torchwick::runtime
