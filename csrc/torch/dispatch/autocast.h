#pragma once

namespace torchwick::backend {

// Makes `torch.autocast("webgpu")` cast the ops that it casts on CUDA.
void register_autocast();

}  // namespace torchwick::backend
