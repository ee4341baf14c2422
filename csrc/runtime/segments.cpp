#include "runtime/segments.h"

#include <algorithm>

namespace torchwick::runtime {
namespace {

// How far apart segments start.
int64_t step_of(const Capabilities& capabilities) {
  return capabilities.max_buffer_bytes - capabilities.segment_overlap();
}

}  // namespace

gpu::Buffer try_create_segments(gpu::Device& device, int64_t bytes, gpu::Usage usage) {
  const Capabilities& capabilities = device.capabilities();
  gpu::Buffer whole{.handle = {}, .bytes = bytes};
  for (int64_t start = 0; start + capabilities.segment_overlap() < bytes; start += step_of(capabilities)) {
    const int64_t size = std::min(bytes - start, capabilities.max_buffer_bytes);
    if (!whole.segments.emplace_back(device.try_create_buffer(size, usage)).handle) return {};
  }
  whole.id = whole.segments[0].id;
  whole.is_in_host_memory = whole.segments[0].is_in_host_memory;
  return whole;
}

gpu::BufferRange locate(const gpu::BufferRange& range, const Capabilities& capabilities) {
  std::vector<gpu::Buffer>& segments = range.buffer->segments;
  if (segments.empty()) return range;
  const int64_t number = std::min<int64_t>(range.offset / step_of(capabilities), std::ssize(segments) - 1);
  const int64_t offset = range.offset - number * step_of(capabilities);
  return {&segments[number], offset, std::min(range.bytes, segments[number].bytes - offset)};
}

void for_each_copy(const gpu::BufferRange& range, const Capabilities& capabilities,
                   const std::function<void(const gpu::BufferRange& part, int64_t start)>& visit) {
  if (range.buffer->segments.empty()) return visit(range, 0);
  int64_t origin = 0;
  for (gpu::Buffer& segment : range.buffer->segments) {
    const int64_t first = std::max(range.offset, origin);
    const int64_t end = std::min(range.offset + range.bytes, origin + segment.bytes);
    if (first < end) visit({&segment, first - origin, end - first}, first - range.offset);
    origin += step_of(capabilities);
  }
}

void repeat_in_neighbours(const gpu::BufferRange& range, const Capabilities& capabilities, gpu::Queue& queue) {
  const gpu::BufferRange written = locate(range, capabilities);
  for_each_copy(range, capabilities, [&](const gpu::BufferRange& part, int64_t start) {
    if (part.buffer == written.buffer) return;
    queue.copy({written.buffer, written.offset + start, part.bytes}, *part.buffer, part.offset);
  });
}

}  // namespace torchwick::runtime
