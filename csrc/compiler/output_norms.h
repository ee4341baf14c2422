#pragma once

#include "compiler/dataflow.h"
#include "kernels/target.h"

namespace torchwick::compiler {

// If the map `reader` norms each head of a recurrence's output, moves it and its sum into that recurrence.
bool fuse_output_norm(Dataflow& flow, size_t reader, const kernels::Target& target);

}  // namespace torchwick::compiler
