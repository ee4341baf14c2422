"""Splits a joint graph into its forward and backward passes, and so decides what is saved between them."""

import operator
from collections.abc import Set
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torchwick._compiler.importer import draws_random_numbers


def _save_random_results(joint: GraphModule) -> None:
    """Checkpointed random ops keep their results: torch can replay a generator only on its own devices."""
    for node in joint.graph.nodes:
        op = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _cast_again(joint: GraphModule, quantized: Set[int]) -> None:
    """The backward pass repeats autocast's casts of quantised weights. A saved cast would hold them expanded."""
    graph, wanted = joint.graph, {PlainAOTInput(position) for position in quantized}
    weights = {node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in wanted}
    casts: set[Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        is_cast = node.target is torch.ops.aten._to_copy.default and sources[0] in weights
        if is_cast or (getattr(node.target, "is_view", False) and sources[0] in casts):
            casts.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def partition_joint(
    joint: GraphModule,
    joint_inputs: Any,
    quantized: Set[int] = frozenset(),
    is_checkpoint: bool = False,
    **options: Any,
) -> Any:
    """`quantized` has the places of such weights among the inputs of Dynamo's graph. A checkpoint saves only inputs."""
    if is_checkpoint:
        if any(map(draws_random_numbers, joint.graph.nodes)):
            raise NotImplementedError("a graph that draws random numbers cannot repeat its forward pass")
        with torch._functorch.config.patch(activation_memory_budget=0):
            return min_cut_rematerialization_partition(joint, joint_inputs, **options)
    _save_random_results(joint)
    _cast_again(joint, quantized)
    return min_cut_rematerialization_partition(joint, joint_inputs, **options)
