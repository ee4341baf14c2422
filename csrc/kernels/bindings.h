#pragma once

#include "base/capabilities.h"
#include "ir/graph.h"

namespace torchwick::kernels {

// Whether the buffer is too large for one binding, so that each access binds its own part of it.
bool has_windows(const ir::Term& access, const ir::Graph& graph, const Capabilities& capabilities);
// Never too few: floats that a kernel may read in packets are taken to need a binding of their own.
size_t count_bindings(const ir::Node& node, const ir::Graph& graph, const Capabilities& capabilities);

}  // namespace torchwick::kernels
