#pragma once

#include <functional>

#include "gpu/queue.h"

// Memory larger than one buffer is a row of *segments*, each of which repeats the start of the next. A kernel's window
// is no longer than that overlap, so it always lies whole in one segment.
namespace torchwick::runtime {

// It has no segments if there is no memory for them.
gpu::Buffer try_create_segments(gpu::Device& device, int64_t bytes, gpu::Usage usage);

// The same bytes in a real buffer. A range that leaves its segment is cut short.
gpu::BufferRange locate(const gpu::BufferRange& range, const Capabilities& capabilities);

// Calls `visit` with each real buffer's part of the range, and with where in the range that part starts.
void for_each_copy(const gpu::BufferRange& range, const Capabilities& capabilities,
                   const std::function<void(const gpu::BufferRange& part, int64_t start)>& visit);

// After a kernel has written the range where `locate` put it, this brings the neighbouring segments up to date.
void repeat_in_neighbours(const gpu::BufferRange& range, const Capabilities& capabilities, gpu::Queue& queue);

}  // namespace torchwick::runtime
