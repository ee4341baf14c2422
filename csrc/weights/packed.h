#pragma once

#include "plan/source.h"
#include "weights/upload.h"

namespace torchwick::weights {

// Of the thing with this index. For an index past their count, the outermost axis goes on.
int64_t offset_along(const plan::Axes& axes, int64_t index);

int64_t unpacked_bytes(std::span<const plan::PackedMatrix> matrices, const ir::BlockFormat& format);
// Gives blocks that hold the matrices' very values, in a file's order of bytes. Addresses lead into `files`.
Read unpacking(std::span<const plan::PackedMatrix> matrices, const ir::BlockFormat& format,
               std::vector<std::span<const std::byte>> files);

}  // namespace torchwick::weights
