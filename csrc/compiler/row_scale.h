#pragma once

#include "compiler/dataflow.h"

namespace torchwick::compiler {

// A value that follows from a sum over each row, as the scale of an RMS norm does.
struct RowScale {
  size_t node;
  ir::BufferId buffer;
  // What is summed, over the domain (rows, length).
  ir::Expr term;
  // In result 0, the sum, and constants.
  ir::Expr value;
};

// Finds a row scale that only `reader` uses, and that `expr`, over (rows, length), reads for its own row only.
std::optional<RowScale> find_row_scale(const Dataflow& flow, const ir::Expr& expr, size_t reader, int64_t rows,
                                       int64_t length);

}  // namespace torchwick::compiler
