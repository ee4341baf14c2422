"""Runs a graph that was traced on CPU tensors on the device: inputs go up, and outputs come back."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakIdKeyDictionary

from torchwick._compiler.parts import DeviceGraph
from torchwick._extension import native

_DEVICE = torch.device("webgpu")

# For each CPU storage, the device copies of the weights in it. They serve every graph, and go when the storage goes.
_weight_copies = WeakIdKeyDictionary()


def _upload(tensor: torch.Tensor, keep_offset: bool) -> torch.Tensor:
    """Keeps the strides, which the graph's views rely on."""
    if tensor.numel() == 0:
        return tensor.to(_DEVICE)
    offset = int(tensor.storage_offset()) if keep_offset else 0
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided((span,), (1,), tensor.storage_offset() - offset)
    return memory.to(_DEVICE).as_strided(tensor.shape, tensor.stride(), offset)


def _upload_if_changed(weight: torch.Tensor, keep_offset: bool) -> torch.Tensor:
    copies = _weight_copies.setdefault(weight.untyped_storage(), {})
    offset = weight.storage_offset()
    place = (offset, weight.shape, weight.stride(), keep_offset and offset > 0)
    fingerprint = native.fingerprint(weight)
    if place not in copies or copies[place][0] != fingerprint:
        copies.pop(place, None)
        # An inference tensor could not be saved for a later call's backward pass.
        with torch.inference_mode(False):
            copies[place] = (fingerprint, _upload(weight, keep_offset))
    copy: torch.Tensor = copies[place][1]
    return copy


def _move_factories(module: GraphModule) -> None:
    def moved(argument: Any) -> Any:
        return _DEVICE if isinstance(argument, torch.device) and argument.type == "cpu" else argument

    for node in module.graph.nodes:
        if not isinstance(node.target, OpOverload):
            continue
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        takes_device = any(each.name == "device" and each.kwarg_only for each in node.target._schema.arguments)
        if takes_device and node.kwargs.get("device") is None:
            node.update_kwarg("device", _DEVICE)


def _is_on(value: Any, device_type: str) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == device_type


class HostGraph:
    """Only the first `visible_outputs` come back, if that is given; the rest stay on the device."""

    def __init__(self, module: GraphModule, weight_positions: set[int], visible_outputs: int | None) -> None:
        _move_factories(module)
        self._graph = DeviceGraph(module, traced_on_cpu=True)
        self._weight_positions = weight_positions
        self._visible_outputs = visible_outputs
        # Only as_strided can tell where in its storage an input starts.
        self._keep_offsets = any("as_strided" in str(node.target) for node in module.graph.nodes)

    def _place(self, position: int, value: Any) -> Any:
        # Dynamo passes Python floats as float64 scalars, which ops take from the CPU.
        if (
            not isinstance(value, torch.Tensor)
            or not value.is_cpu
            or (value.dtype == torch.float64 and not value.dim())
        ):
            return value
        upload = _upload_if_changed if position in self._weight_positions else _upload
        return upload(value, self._keep_offsets)

    def __call__(self, *inputs: Any) -> list[Any]:
        placed = [self._place(position, value) for position, value in enumerate(inputs)]
        outputs = self._graph(*placed)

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
