"""Runs an ATen graph as compiled parts, with whatever cannot be compiled run eagerly between them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torchwick._compiler.importer import import_program, is_importable
from torchwick._compiler.layouts import adapt_to_real_strides
from torchwick._extension import native

aten = torch.ops.aten
_Values = dict[Node, Any]
# For each node, the values that no later one needs.
_LastUses = dict[Node, list[Node]]
# Their branches and bodies are graphs that are only ever called.
_CONTROL_FLOW = ("cond", "while_loop")


def _find_last_uses(nodes: Sequence[Node]) -> _LastUses:
    last_user = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    last_uses: _LastUses = {node: [] for node in nodes}
    for source, node in last_user.items():
        last_uses[node].append(source)
    return last_uses


def _yields_host_tensor(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_cpu for value in tree_leaves(node.meta.get("val")))


class _EagerPart:
    def __init__(self, nodes: Sequence[Node], last_uses: _LastUses) -> None:
        self._nodes = nodes
        self._last_uses = last_uses

    def run(self, values: _Values) -> None:
        for node in self._nodes:
            assert callable(node.target)
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            for finished in self._last_uses[node]:
                del values[finished]


class _CompiledPart:
    def __init__(self, nodes: Sequence[Node], eager: set[Node], last_uses: _LastUses, sizes_vary: bool) -> None:
        inside = set(nodes)
        self._nodes = nodes
        self._eager = eager
        self._last_uses = last_uses
        self._sizes_vary = sizes_vary
        self._inputs = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
        self._outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._finished = [source for node in nodes for source in last_uses[node] if source not in inside]
        self._program = import_program(self._inputs, nodes, self._outputs, sizes_vary)
        self._pieces: list[_EagerPart | _CompiledPart] = []

    def run(self, values: _Values) -> None:
        if not self._pieces:
            try:
                results = self._program.run([*map(values.__getitem__, self._inputs)])
                values.update(zip(self._outputs, results, strict=True))
                for finished in self._finished:
                    del values[finished]
                return
            except native.UncompiledInstruction as refusal:
                self._split_at(int(str(refusal)))
        for piece in self._pieces:
            piece.run(values)

    def _split_at(self, instruction: int) -> None:
        refused = [node for node in self._nodes if node.target is not operator.getitem][instruction]

        # The same op on the same dtypes and devices would be refused again, one replay at a time.
        def kind(node: Node) -> Any:
            tensors = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
            return node.target, [(each.dtype, each.device) for each in tensors if isinstance(each, torch.Tensor)]

        self._eager.update(node for node in self._nodes if kind(node) == kind(refused))
        self._pieces = _split(self._nodes, self._eager, self._last_uses, self._sizes_vary)


def _split(
    nodes: Sequence[Node], eager: set[Node], last_uses: _LastUses, sizes_vary: bool
) -> list[_EagerPart | _CompiledPart]:
    def is_eager(node: Node) -> bool:
        return is_eager(node.all_input_nodes[0]) if node.target is operator.getitem else node in eager

    return [
        _EagerPart(list(run), last_uses) if runs_eagerly else _CompiledPart(list(run), eager, last_uses, sizes_vary)
        for runs_eagerly, run in itertools.groupby(nodes, is_eager)
    ]


class DeviceGraph:
    """`traced_on_cpu` says that the recorded values are on the CPU although the graph will run on the device.

    Where sizes vary, a graph that `builds_ahead` gets the shaders for all of them at its first run.
    """

    def __init__(self, module: GraphModule, traced_on_cpu: bool = False, builds_ahead: bool = True) -> None:
        graph = module.graph
        for node in graph.find_nodes(op="call_function", target=operator.getitem):
            node.all_input_nodes[0].append(node)
        for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(node)
        adapt_to_real_strides(graph)

        self._inputs = graph.find_nodes(op="placeholder")
        self._outputs: Any = graph.output_node().args[0]
        self._constants = {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        for node, value in self._constants.items():
            if isinstance(value, GraphModule) and all(str(user.target) in _CONTROL_FLOW for user in node.users):
                self._constants[node] = DeviceGraph(value, traced_on_cpu)
        if traced_on_cpu:
            tensors = {node: value for node, value in self._constants.items() if isinstance(value, torch.Tensor)}
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                self._constants.update({node: value.to("webgpu") for node, value in tensors.items()})

        calls = [node for node in graph.nodes if node.op == "call_function"]
        eager = {node for node in calls if not is_importable(node) or (not traced_on_cpu and _yields_host_tensor(node))}
        # Host constants, such as a new cache's empty tensors, would otherwise cut the graph in every layer.
        constants = {node for node in eager if node.target is aten.lift_fresh_copy.default}
        calls.sort(key=lambda node: node not in constants)
        sizes_vary = builds_ahead and any(isinstance(node.meta.get("val"), torch.SymInt) for node in self._inputs)
        self._parts = _split(calls, eager, _find_last_uses([*calls, graph.output_node()]), sizes_vary)

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        values.update(self._constants)
        for part in self._parts:
            part.run(values)
        if isinstance(self._outputs, Node):
            return values[self._outputs]
        return tuple(values[output] if isinstance(output, Node) else output for output in self._outputs)
