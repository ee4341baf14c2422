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
from torchwick._extension import native

aten = torch.ops.aten
_Values = dict[Node, Any]


def _yields_host_tensor(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_cpu for value in tree_leaves(node.meta.get("val")))


class _EagerPart:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def run(self, values: _Values) -> None:
        for node in self._nodes:
            assert callable(node.target)
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)


class _CompiledPart:
    def __init__(self, nodes: Sequence[Node], eager: set[Node], sizes_vary: bool) -> None:
        inside = set(nodes)
        self._nodes = nodes
        self._eager = eager
        self._sizes_vary = sizes_vary
        self._inputs = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
        self._outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._program = import_program(self._inputs, nodes, self._outputs, sizes_vary)
        self._pieces: list[_EagerPart | _CompiledPart] = []

    def run(self, values: _Values) -> None:
        if not self._pieces:
            try:
                results = self._program.run([*map(values.__getitem__, self._inputs)])
                values.update(zip(self._outputs, results, strict=True))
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
        self._pieces = _split(self._nodes, self._eager, self._sizes_vary)


def _split(nodes: Sequence[Node], eager: set[Node], sizes_vary: bool) -> list[_EagerPart | _CompiledPart]:
    def is_eager(node: Node) -> bool:
        return is_eager(node.all_input_nodes[0]) if node.target is operator.getitem else node in eager

    return [
        _EagerPart(list(run)) if runs_eagerly else _CompiledPart(list(run), eager, sizes_vary)
        for runs_eagerly, run in itertools.groupby(nodes, is_eager)
    ]


class DeviceGraph:
    """`traced_on_cpu` says that the recorded values are on the CPU although the graph will run on the device."""

    def __init__(self, module: GraphModule, traced_on_cpu: bool = False) -> None:
        graph = module.graph
        for node in graph.find_nodes(op="call_function", target=operator.getitem):
            node.all_input_nodes[0].append(node)
        # Our strides may differ from the traced ones, and in a functional graph a copy does as well as a view.
        for view in (aten.view.default, aten._unsafe_view.default):
            for node in graph.find_nodes(op="call_function", target=view):
                node.target = aten.reshape.default
        for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(node)

        self._inputs = graph.find_nodes(op="placeholder")
        self._outputs: Any = graph.output_node().args[0]
        self._constants = {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        if traced_on_cpu:
            tensors = {node: value for node, value in self._constants.items() if isinstance(value, torch.Tensor)}
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                self._constants.update({node: value.to("webgpu") for node, value in tensors.items()})

        calls = [node for node in graph.nodes if node.op == "call_function"]
        eager = {node for node in calls if not is_importable(node) or (not traced_on_cpu and _yields_host_tensor(node))}
        # Host constants, such as a new cache's empty tensors, would otherwise cut the graph in every layer.
        constants = {node for node in eager if node.target is aten.lift_fresh_copy.default}
        calls.sort(key=lambda node: node not in constants)
        sizes_vary = any(isinstance(node.meta.get("val"), torch.SymInt) for node in self._inputs)
        self._parts = _split(calls, eager, sizes_vary)

    def __call__(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        values.update(self._constants)
        for part in self._parts:
            part.run(values)
        return [values[output] if isinstance(output, Node) else output for output in self._outputs]
