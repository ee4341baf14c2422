#include "runtime/devices.h"
#include "torch/device/quantized.h"
#include "torch/dispatch/recorder.h"
#include "torch/errors.h"
#include "torch/ops/decoding.h"

namespace torchwick::backend {
namespace {

ir::Expr rows_at(Recorder& recorder, const at::Tensor& cache, const at::Tensor& slots) {
  TORCH_CHECK(cache.dim() == 2 && cache.is_contiguous() && slots.scalar_type() == at::kInt,
              "expected a contiguous cache of (slots, depth), and int32 slots");
  const int64_t depth = cache.size(1);
  const ir::Expr offsets = reindex(recorder.read(slots), {ir::repeating(slots.numel(), depth, 1)}) * ir::int32(depth);
  const ir::Expr first_slot = recorder.view(cache, {slots.numel(), depth}, {0, 1});
  return offset_by(first_slot, offsets, depth, cache.numel() - depth);
}

}  // namespace

at::Tensor read_slots(const at::Tensor& cache, const at::Tensor& slots) {
  at::DimVector sizes(slots.sizes());
  sizes.push_back(cache.size(-1));
  at::Tensor rows = new_tensor(sizes, {}, cache.scalar_type(), cache.device());
  Recorder recorder;
  recorder.write(rows, rows_at(recorder, cache, slots));
  with_torch_errors([&] { recorder.run(); });
  return rows;
}

void write_slots(const at::Tensor& cache, const at::Tensor& slots, const at::Tensor& rows) {
  TORCH_CHECK(rows.numel() == slots.numel() * cache.size(-1), "write_slots takes a slot for each row");
  Recorder recorder;
  const ir::Expr place = rows_at(recorder, cache, slots);
  if (format_of(cache) != nullptr) {
    recorder.store_blocks(place, recorder.read(rows));
  } else {
    recorder.store(place, recorder.read(rows));
  }
  with_torch_errors([&] { recorder.run(); });
}

at::Tensor grown(const at::Tensor& cache, int64_t slots, int64_t kept) {
  TORCH_CHECK(cache.dim() == 4 && cache.is_contiguous() && kept <= std::min(cache.size(2), slots), "a cache of shape ",
              cache.sizes(), " cannot keep ", kept, " of ", slots, " slots");
  at::Tensor larger = cache.new_empty({cache.size(0), cache.size(1), slots, cache.size(3)});
  if (kept == 0) return larger;
  const int64_t slot_bytes = cache.size(3) * cache.element_size();
  if (slot_bytes % 4 != 0 || cache.storage_offset() != 0 || !memory_of(larger).segments.empty()) {
    larger.narrow(2, 0, kept).copy_(cache.narrow(2, 0, kept));
    return larger;
  }
  with_torch_errors([&] {
    runtime::open_device(cache.device().index())
        .copy_rows({&memory_of(cache), 0, kept * slot_bytes}, cache.size(2) * slot_bytes, memory_of(larger),
                   slots * slot_bytes, cache.size(0) * cache.size(1));
  });
  return larger;
}

}  // namespace torchwick::backend
