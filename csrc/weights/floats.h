#pragma once

#include <span>

#include "plan/source.h"

namespace torchwick::weights {

float load_float(ir::DType dtype, const std::byte* from);
void store_float(ir::DType dtype, float value, std::byte* to);

// From a source's stored dtype to the one that it keeps, with its change. It rounds as PyTorch's CPU does.
void convert_floats(const plan::Source& source, std::span<const std::byte> from, std::span<std::byte> to);

}  // namespace torchwick::weights
