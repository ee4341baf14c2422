#pragma once

#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "gpu/queue.h"

namespace torchwick::runtime {

struct MemoryUse {
  int64_t allocated = 0;
  int64_t reserved = 0;
  int64_t peak_allocated = 0;
  int64_t peak_reserved = 0;
};

// Recycles whole buffers: WebGPU judges aliasing by buffer, so tensors cannot share one. Work runs in order, so a
// buffer may be handed out again while earlier uses are still queued.
class Pool {
 public:
  // Given the `adapter`, it may keep more idle buffers while that has memory to spare.
  Pool(gpu::Device& device, gpu::Queue& queue, gpu::Usage usage, int64_t budget = INT64_MAX,
       const gpu::Adapter* adapter = nullptr)
      : device_(device), queue_(queue), usage_(usage), budget_(budget), adapter_(adapter) {}

  std::unique_ptr<gpu::Buffer> take(int64_t bytes);
  void give_back(std::unique_ptr<gpu::Buffer> buffer);
  void release_idle();

  const MemoryUse& use() const { return use_; }
  void reset_peaks();

 private:
  std::unique_ptr<gpu::Buffer> create(int64_t bytes);
  void learn_if_dropped(int64_t bytes);
  void shrink_to(int64_t reserved);

  struct Idle {
    std::unique_ptr<gpu::Buffer> buffer;
    uint64_t since;
  };

  gpu::Device& device_;
  gpu::Queue& queue_;
  gpu::Usage usage_;
  int64_t budget_;
  const gpu::Adapter* adapter_;
  // By size and id. Taking the first that fits, whatever the order in which they came back, gives a repeated step the
  // same buffers, so that it finds its bind groups and commands.
  std::map<std::pair<int64_t, uint64_t>, Idle> idle_;
  uint64_t clock_ = 0;
  int64_t high_water_ = 0;
  // The sizes of the buffers that were destroyed last, and the sum of those that were then wanted again.
  std::deque<int64_t> dropped_;
  int64_t learned_slack_ = 0;
  MemoryUse use_;
};

}  // namespace torchwick::runtime
