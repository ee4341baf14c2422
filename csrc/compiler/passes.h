#pragma once

#include <map>

#include "compiler/dataflow.h"
#include "kernels/kernels.h"
#include "plan/plan.h"

// The passes, in the order in which `compile` runs them.
namespace torchwick::compiler {

using kernels::Target;

void remove_dead_nodes(ir::Graph& graph);

// Functionalisation copies the whole cache on every step; the write can go straight into it.
void restore_in_place_writes(Dataflow& flow);

// RoPE may write the even elements and then the odd ones. As one store they need no atomics, and can be fused.
void join_interleaved_writes(Dataflow& flow, const Target& target);

// Callers copy each head of keys once for every query head that shares it; the kernel can share it instead.
void group_repeated_heads(Dataflow& flow);

// A static cache is mostly hidden by its mask. Finding the visible range makes the cost follow the tokens present.
void bound_attention_keys(ir::Graph& graph, const Target& target);

// Gate and up weights may share one matrix. As two matmuls, they can be fused with what joins their results.
void unpack_paired_matmuls(ir::Graph& graph);

// A matmul with one column is recorded the other way round. With a step's few rows on the left again, it can join the
// other matmuls of those rows.
void put_few_rows_left(ir::Graph& graph, const Target& target);

// Copies what a node would read while other threads overwrite it.
void separate_aliases(ir::Graph& graph, const Target& target);

// Cuts nodes until every operand fits one binding, every index fits 31 bits and every loop is short enough.
void split_oversized(ir::Graph& graph, const Target& target);

// Every layer converts and scans the same mask.
void merge_duplicates(ir::Graph& graph);

// Moves pointwise work into the nodes that read it.
void inline_maps(Dataflow& flow, const Target& target);

// Moves the write of a step's keys and values into the attention that reads the cache.
void fuse_cache_appends(Dataflow& flow, const Target& target);

// Moves pointwise work into the kernel whose result it reads. Two matmuls of one input, as in SwiGLU, become one.
void fuse_epilogues(Dataflow& flow, const Target& target);

// Moves per-head norms of the query and the new key into attention.
void fuse_head_norms(Dataflow& flow, const Target& target);

// Joins mat-vecs of one input, such as Q, K and V.
void merge_sibling_matvecs(Dataflow& flow, const Target& target);

// A norm scales a whole row, so a mat-vec can sum the squares as it goes and scale its results instead.
void fuse_matvec_norms(Dataflow& flow, const Target& target);

// Joins neighbouring pointwise nodes that do not depend on each other. Small ones may join those at the start.
void batch_maps(Dataflow& flow, const Target& target);

// A tile is stored along its columns. Where memory runs along the rows, the two operands change places.
void turn_matmuls(ir::Graph& graph, const Target& target);

// Gives narrow elements of temporaries a word each, so that writing them needs no atomics.
void widen_temporaries(ir::Graph& graph, const Target& target);

// Runs of small nodes become one dispatch: those that choose a token's experts, and in a step of generation, the norms
// that no other kernel has taken, with their neighbours. The chains are listed by their first node.
std::map<size_t, kernels::Chain> find_chains(const Dataflow& flow, const Target& target);

// Numbers the buffers for the plan. Temporaries whose lives do not overlap share one.
plan::Plan assign_memory(const ir::Graph& graph, std::vector<plan::Dispatch> dispatches);

}  // namespace torchwick::compiler
