#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "plan/source.h"

namespace torchwick::backend {

// Fills the bytes of `memory` with a file's blocks, in the device's order, and with the format's code `book`.
// `stored` are bytes on the CPU, seen end to end as `piece_count` equal pieces. `order` picks those in turn.
void upload_blocks(const at::Tensor& memory, std::string_view format, const std::optional<at::Tensor>& book,
                   const std::vector<at::Tensor>& stored, const at::Tensor& order, int64_t piece_count);

// The bytes of a matrix's blocks, a row for each of its own. Its addresses lead into these tensors, as into files.
at::Tensor unpack_blocks(const plan::PackedMatrix& matrix, std::string_view format,
                         const std::vector<at::Tensor>& stored);

}  // namespace torchwick::backend
