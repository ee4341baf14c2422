#pragma once

namespace torchwick::backend {

// Shows kernels in `torch.profiler`, in the torch versions that take a device's own profiler.
void register_profiler();

}  // namespace torchwick::backend
