#include "compiler/compile.h"

#include <utility>

#include "compiler/passes.h"
#include "kernels/kernels.h"

namespace torchwick::compiler {
namespace {

void undo_copies(ir::Graph& graph, const Target& target) {
  Dataflow flow(graph);
  restore_in_place_writes(flow);
  join_interleaved_writes(flow, target);
  group_repeated_heads(flow);
}

void fuse(ir::Graph& graph, const Target& target) {
  Dataflow flow(graph);
  // The first round leaves some shared values cheap enough for the second.
  inline_maps(flow, target);
  inline_maps(flow, target);
  fuse_cache_appends(flow, target);
  fuse_epilogues(flow, target);
  fuse_head_norms(flow, target);
  merge_sibling_matvecs(flow, target);
  fuse_matvec_norms(flow, target);
  batch_maps(flow, target);
}

}  // namespace

plan::Plan compile(ir::Graph graph, const Target& target) {
  undo_copies(graph, target);
  remove_dead_nodes(graph);
  bound_attention_keys(graph, target);
  unpack_paired_matmuls(graph);
  put_few_rows_left(graph, target);
  separate_aliases(graph, target);
  split_oversized(graph, target);
  merge_duplicates(graph);
  fuse(graph, target);
  remove_dead_nodes(graph);
  turn_matmuls(graph, target);
  widen_temporaries(graph, target);

  const std::map<size_t, kernels::Chain> chains = find_chains(Dataflow(graph), target);
  kernels::Lowering lowering{graph, target};
  for (size_t number = 0; number < graph.nodes.size();) {
    if (const auto chain = chains.find(number); chain != chains.end()) {
      kernels::lower_chain(chain->second, lowering);
      number += chain->second.nodes.size();
    } else {
      kernels::lower(graph.nodes[number++], lowering);
    }
  }
  return assign_memory(graph, std::move(lowering.dispatches));
}

}  // namespace torchwick::compiler
