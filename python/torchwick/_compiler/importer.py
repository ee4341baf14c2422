"""Hands a straight run of FX nodes to C++."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchwick._extension import native

_EXPERT_OPS = ("experts", "frozen_experts_backward", "enter_experts", "leave_experts", "expert_outer_products")
_HYBRID_OPS = ("recur", "recur_backward", "causal_conv", "causal_conv_step")
_OWN_OPS = {f"torchwick::{name}" for name in (*_EXPERT_OPS, *_HYBRID_OPS)}


def _arguments(node: Node, op: OpOverload) -> list[Any]:
    """In the schema's order, with `...` for those left to their defaults."""
    named = [node.kwargs.get(parameter.name, ...) for parameter in op._schema.arguments[len(node.args) :]]
    return [*node.args, *named]


def _with_flat_arguments(node: Node) -> tuple[Callable[..., Any], list[Any]]:
    """Arithmetic on sizes, as a function of plain numbers."""
    function: Any = node.target
    leaves, structure = tree_flatten(node.args)
    return lambda *numbers: function(*tree_unflatten(numbers, structure)), leaves


def import_program(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], sizes_vary: bool) -> Any:
    numbers = {node: number for number, node in enumerate(inputs)}
    references = {node: native.Reference(number, None) for node, number in numbers.items()}
    instructions: list[tuple[Any, Any]] = []
    for node in nodes:
        if node.target is operator.getitem:
            references[node] = native.Reference(numbers[node.all_input_nodes[0]], cast(int, node.args[1]))
            continue
        target: Any = node.target
        if isinstance(target, OpOverload):
            arguments = _arguments(node, target)
            target = (target._schema.name, target._schema.overload_name)
        else:
            target, arguments = _with_flat_arguments(node)
        numbers[node] = len(inputs) + len(instructions)
        references[node] = native.Reference(numbers[node], None)
        instructions.append((target, map_arg(arguments, cast(Any, references).__getitem__)))
    return native.Program(instructions, [references[node] for node in outputs], sizes_vary)


def draws_random_numbers(node: Node) -> bool:
    """Attention is tagged as random whatever its dropout."""
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    arguments = dict(zip((each.name for each in op._schema.arguments), _arguments(node, op), strict=True))
    return torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") not in (0, ...)


def is_importable(node: Node) -> bool:
    """Whether a plan could stand for the node. Replaying it may still show that it needs real data."""
    if isinstance(node.target, OpOverload):
        dispatched = torch._C._dispatch_has_kernel(node.target.name())
        native_op = node.target.namespace in ("aten", "prims") or node.target.name() in _OWN_OPS
        return native_op and dispatched and node.target is not torch.ops.aten._print.default
    numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return not node.kwargs and all(isinstance(value, numbers) for value in values)
