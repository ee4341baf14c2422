#include "kernels/bindings.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace torchwick::kernels {
namespace {

using ir::Op;
using ir::Term;

bool reports_faults(const Term& term) {
  const bool divides = term.is(Op::TruncDiv) || term.is(Op::FloorDiv) || term.is(Op::Remainder) || term.is(Op::Fmod);
  return term.is(Op::CheckIndex) || term.is(Op::Require) || (divides && !is_float(term.dtype));
}

}  // namespace

bool has_windows(const Term& access, const ir::Graph& graph, const Capabilities& capabilities) {
  return graph.buffers[access.buffer].bytes > capabilities.max_binding_bytes;
}

size_t count_bindings(const ir::Node& node, const ir::Graph& graph, const Capabilities& capabilities) {
  std::vector<const Term*> packed;
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (!node.input_rule(input).in_packets) continue;
    visit(node.inputs[input], [&](const Term& term) {
      if (is_float(term.dtype)) packed.push_back(&term);
    });
  }

  const std::vector<ir::BufferId> written = node.writes();
  std::vector<std::pair<ir::BufferId, const Term*>> bound;
  bool faults = false;
  node.for_each_term([&](const Term& term) {
    faults = faults || reports_faults(term);
    if (!term.is_load() || std::ranges::count(written, term.buffer) > 0) return;
    const bool alone = has_windows(term, graph, capabilities) || std::ranges::count(packed, &term) > 0;
    const std::pair<ir::BufferId, const Term*> binding(term.buffer, alone ? &term : nullptr);
    if (alone || std::ranges::count(bound, binding) == 0) bound.push_back(binding);
  });
  return written.size() + bound.size() + (faults ? 1 : 0);
}

}  // namespace torchwick::kernels
