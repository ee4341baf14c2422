"""What can be told about a Dynamo graph without loading the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def all_nodes(module: "torch.fx.GraphModule") -> "list[torch.fx.Node]":
    """With those of its branches and loop bodies."""
    modules = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [node for each in modules for node in each.graph.nodes]


def device_types(graph: "torch.fx.GraphModule", inputs: Sequence[Any]) -> set[str]:
    values = tree_leaves([*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)])
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}
