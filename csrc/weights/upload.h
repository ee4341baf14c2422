#pragma once

#include "ir/blocks.h"
#include "runtime/runtime.h"

namespace torchwick::weights {

// Fills `to` with a weight's bytes from this offset on, and leaves what lies past their end. Threads call it at once.
using Read = std::function<void(int64_t from, std::span<std::byte> to)>;

// Turns a file's blocks into the device's groups. Both arguments of the result must be whole groups.
Read regrouping(const ir::BlockFormat& format, Read blocks);

// Threads read straight into staging memory. With a `format`, `read` gives groups, and `book` opens each chapter.
void upload(runtime::Runtime& runtime, runtime::Memory& memory, int64_t bytes, const Read& read,
            const ir::BlockFormat* format = nullptr, std::span<const std::byte> book = {});

}  // namespace torchwick::weights
