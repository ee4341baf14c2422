"""Runs a graph that was traced on CPU tensors on the device: inputs go up, and outputs come back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from torchwick import _device
from torchwick._compiler.importer import draws_random_numbers
from torchwick._compiler.layouts import reads_storage
from torchwick._compiler.parts import DeviceGraph
from torchwick._compiler.uploads import copies_of_weights, upload
from torchwick._extension import native
from torchwick._graphs import all_nodes

_DEVICE = torch.device("webgpu")


def _move_factories(module: GraphModule) -> None:
    def moved(argument: Any) -> Any:
        return _DEVICE if isinstance(argument, torch.device) and argument.type == "cpu" else argument

    for node in all_nodes(module):
        if not isinstance(node.target, OpOverload):
            continue
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        takes_device = any(each.name == "device" and each.kwarg_only for each in node.target._schema.arguments)
        if takes_device and node.kwargs.get("device") is None:
            node.update_kwarg("device", _DEVICE)
    for each in module.modules():
        if isinstance(each, GraphModule) and each is not module:
            each.recompile()


@contextlib.contextmanager
def _seeded_from_the_cpu() -> Iterator[None]:
    """A CPU program saves and restores only the CPU's generator, as checkpointing does."""
    state = _device.get_rng_state()
    _device.manual_seed(int(torch.randint(2**62, (), device="cpu")))
    try:
        yield
    finally:
        _device.set_rng_state(state)


def _is_on(value: Any, device_type: str) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == device_type


def _needs_upload(value: Any) -> bool:
    """Dynamo passes Python floats as float64 scalars, which ops take from the CPU."""
    return _is_on(value, "cpu") and (value.dtype != torch.float64 or value.dim() > 0)


class HostGraph:
    """Only the first `visible_outputs` come back, if that is given; the rest stay on the device."""

    def __init__(self, module: GraphModule, weight_positions: set[int], visible_outputs: int | None) -> None:
        _move_factories(module)
        self._graph = DeviceGraph(module, traced_on_cpu=True)
        self._weight_positions = weight_positions
        self._visible_outputs = visible_outputs
        self._needs_whole_storages = any(map(reads_storage, module.graph.nodes))
        self._seeded = (
            _seeded_from_the_cpu if any(map(draws_random_numbers, all_nodes(module))) else contextlib.nullcontext
        )

    def _place(self, inputs: tuple[Any, ...]) -> list[Any]:
        moving = {position: value for position, value in enumerate(inputs) if _needs_upload(value)}
        weights = {position: moving.pop(position) for position in self._weight_positions if position in moving}
        copies = dict(zip(weights, copies_of_weights(weights.values(), self._needs_whole_storages), strict=True))
        copies |= {position: upload(value, self._needs_whole_storages) for position, value in moving.items()}
        return [copies.get(position, value) for position, value in enumerate(inputs)]

    def __call__(self, *inputs: Any) -> list[Any]:
        placed = self._place(inputs)
        with self._seeded():
            outputs = list(self._graph(*placed))

        moved = {
            copy.untyped_storage()._cdata: (value, copy)
            for value, copy in zip(inputs, placed, strict=True)
            if copy is not value
        }
        computed = []
        for position, output in enumerate(outputs[: self._visible_outputs]):
            if not _is_on(output, "webgpu"):
                continue
            value, copy = moved.get(output.untyped_storage()._cdata, (None, None))
            if value is not None and copy is not None and output.dtype == value.dtype:
                offset = value.storage_offset() - copy.storage_offset() + output.storage_offset()
                outputs[position] = value.as_strided(output.shape, output.stride(), offset)
            else:
                computed.append(position)
        for position, output in zip(computed, native.download_all([outputs[each] for each in computed]), strict=True):
            outputs[position] = output
        return outputs
