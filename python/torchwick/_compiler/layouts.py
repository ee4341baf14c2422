"""Rewrites a graph where strides matter. The device's ops may lay a result out otherwise than the traced ones did."""

import math
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from torchwick._graphs import all_nodes

aten = torch.ops.aten

# Each returns a copy of the whole storage of its first argument, with part of it overwritten.
_SCATTERS = (aten.select_scatter.default, aten.slice_scatter.default, aten.diagonal_scatter.default)
_KEEP_THE_LAYOUT = (*_SCATTERS, aten.copy.default, aten.as_strided_scatter.default, aten._unsafe_view.default)
_REINTERPRET = (aten.view.dtype, aten.view_as_complex.default, aten._reshape_alias.default)


def reads_storage(node: Node) -> bool:
    """Whether it can tell where in their storages its arguments lie. Any op but torch's and ours might."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if not isinstance(node.target, OpOverload):
        return isinstance(node.target, torch._ops.HigherOrderOperator)
    foreign = node.target.namespace not in ("aten", "prims", "torchwick")
    return foreign or "as_strided" in node.target.name() or node.target in _REINTERPRET


def _op_of(node: Node) -> Any:
    return node.all_input_nodes[0].target if node.target is operator.getitem else node.target


def _inherits_layout(node: Node) -> bool:
    op = _op_of(node)
    return isinstance(op, OpOverload) and (op.is_view or op in _KEEP_THE_LAYOUT)


def _traced_size(size: Any) -> float:
    """A size that depends on data is taken to be large."""
    hint: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    return math.inf if hint is None else float(hint)


def _call(graph: Graph, op: OpOverload, source: Node, *arguments: Any) -> Node:
    node = graph.call_function(op, (source, *arguments))
    node.meta["val"] = source.meta["val"]
    return node


def _restore_traced_order(graph: Graph, node: Node) -> None:
    """This costs nothing where the result already has it."""
    op, value = _op_of(node), node.meta.get("val")
    if not isinstance(op, OpOverload) or not isinstance(value, torch.Tensor) or value.dim() < 2:
        return
    if op._schema.is_mutable or "strided" in op.name() or value.layout != torch.strided:
        return
    order = sorted(range(value.dim()), key=lambda dim: -_traced_size(value.stride(dim)))
    users = list(node.users)
    with graph.inserting_before(node.next):
        dense = _call(graph, aten.contiguous.default, _call(graph, aten.permute.default, node, order))
        restored = _call(graph, aten.permute.default, dense, [order.index(dim) for dim in range(value.dim())])
    for user in users:
        user.replace_input_with(node, restored)


def _pin_observed_layouts(graph: Graph) -> set[Node]:
    """Returns the nodes whose strides a later op or the graph's caller can see."""
    observers = [node for node in graph.nodes if reads_storage(node) or node.op == "output"]
    pinned: set[Node] = set()
    for node in [source for observer in observers for source in observer.all_input_nodes]:
        while node not in pinned:
            pinned.add(node)
            if not _inherits_layout(node):
                _restore_traced_order(graph, node)
                break
            node = node.all_input_nodes[0]
    return pinned


def _copy_only_the_view(graph: Graph, node: Node) -> None:
    """`y[i] = x` is traced as a copy into a view, which copies all of `y` to keep the view's strides."""
    target = node.all_input_nodes[0]
    if node.target is aten.copy.default or _op_of(target) not in _SCATTERS:
        with graph.inserting_before(node):
            op = aten.empty_like.default if node.target is aten.copy.default else aten.clone.default
            node.update_arg(0, _call(graph, op, target))


def adapt_to_real_strides(graph: Graph) -> None:
    pinned = _pin_observed_layouts(graph)
    for node in list(graph.nodes):
        if node in pinned:
            continue
        if node.target in (aten.view.default, aten._unsafe_view.default):
            # In a functional graph, a copy does as well as a view.
            node.target = aten.reshape.default
        elif node.target is aten.copy.default or node.target in _SCATTERS:
            _copy_only_the_view(graph, node)


def _writes_in_place(node: Node) -> bool:
    """Of a call in Dynamo's graph, such as `scatter_`. `copy_` keeps the layout by itself."""
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    if node.op not in ("call_method", "call_function") or not name.endswith("_") or name == "copy_":
        return False
    # A custom op may have such a name too, but cannot return its argument.
    returns_it = node.meta.get("example_value") is node.all_input_nodes[0].meta.get("example_value")
    if not (returns_it and hasattr(aten, name) and hasattr(aten, name[:-1])):
        return False
    ops = getattr(aten, name)
    return all(torch.Tag.inplace_view not in getattr(ops, each).tags for each in ops.overloads())


def _is_permuted_or_expanded(argument: Any) -> bool:
    value = argument.meta.get("example_value") if isinstance(argument, Node) else None
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    strides = [_traced_size(value.stride(dim)) for dim in range(value.dim()) if _traced_size(value.size(dim)) > 1]
    return 0 in strides or strides != sorted(strides, reverse=True)


def keep_layouts_in_place(traced: GraphModule) -> None:
    """AOTAutograd puts `scatter` for `scatter_`, and its result is contiguous. Dynamo has seen the old strides.

    So the op runs on a clone, which is copied back. That copy also refuses an expanded tensor, whose writes
    AOTAutograd gets wrong.
    """
    writes = [
        node
        for node in all_nodes(traced)
        if node.args and _is_permuted_or_expanded(node.args[0]) and _writes_in_place(node)
    ]
    for node in writes:
        graph, target = node.graph, node.args[0]
        with graph.inserting_before(node):
            node.update_arg(0, graph.call_method("clone", (target,)))
        with graph.inserting_after(node):
            copied = graph.call_method("copy_")
        node.replace_all_uses_with(copied)
        copied.args = target, node
    for module in {node.graph.owning_module for node in writes}:
        assert module is not None
        module.recompile()
