"""Runs a graph that was traced on CPU tensors on the device: inputs go up, and outputs come back."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from torchwick import _device
from torchwick._compiler.importer import draws_random_numbers
from torchwick._compiler.layouts import reads_storage
from torchwick._compiler.parts import DeviceGraph
from torchwick._extension import native

_DEVICE = torch.device("webgpu")

# For each CPU storage, the device copies of the weights in it. They serve every graph, and go when the storage goes.
_weight_copies = WeakIdKeyDictionary()


def _forget_copies(weights: Iterable[torch.Tensor]) -> None:
    for weight in weights:
        if weight.is_cpu and weight.layout == torch.strided:
            _weight_copies.pop(weight.untyped_storage(), None)


def _forget_stepped_weights(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused step raises no version, and may change too few rows of an embedding for a fingerprint to see."""
    if _weight_copies and not torch.compiler.is_compiling():
        _forget_copies(weight for group in optimizer.param_groups for weight in group["params"])


register_optimizer_step_post_hook(_forget_stepped_weights)


def _upload(tensor: torch.Tensor, whole_storage: bool) -> torch.Tensor:
    """Keeps the strides, which the graph's views rely on."""
    if tensor.numel() == 0:
        return tensor.to(_DEVICE)
    if whole_storage:
        start, span = 0, tensor.untyped_storage().nbytes() // tensor.itemsize
    else:
        start = int(tensor.storage_offset())
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided((span,), (1,), start)
    return memory.to(_DEVICE).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - start)


def _upload_if_changed(weight: torch.Tensor, whole_storage: bool) -> torch.Tensor:
    copies = _weight_copies.setdefault(weight.untyped_storage(), {})
    is_part = weight.nbytes < weight.untyped_storage().nbytes()
    place = (weight.storage_offset(), weight.shape, weight.stride(), whole_storage and is_part)
    fingerprint = native.fingerprint(weight)
    if place not in copies or copies[place][0] != fingerprint:
        copies.pop(place, None)
        # An inference tensor could not be saved for a later call's backward pass.
        with torch.inference_mode(False):
            copies[place] = (fingerprint, _upload(weight, whole_storage))
    copy: torch.Tensor = copies[place][1]
    return copy


def _all_nodes(module: GraphModule) -> list[Node]:
    """With those of its branches and loop bodies."""
    return [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]


def _move_factories(module: GraphModule) -> None:
    def moved(argument: Any) -> Any:
        return _DEVICE if isinstance(argument, torch.device) and argument.type == "cpu" else argument

    for node in _all_nodes(module):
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


class HostGraph:
    """Only the first `visible_outputs` come back, if that is given; the rest stay on the device."""

    def __init__(self, module: GraphModule, weight_positions: set[int], visible_outputs: int | None) -> None:
        _move_factories(module)
        self._graph = DeviceGraph(module, traced_on_cpu=True)
        self._weight_positions = weight_positions
        self._visible_outputs = visible_outputs
        self._needs_whole_storages = any(map(reads_storage, module.graph.nodes))
        self._seeded = (
            _seeded_from_the_cpu if any(map(draws_random_numbers, _all_nodes(module))) else contextlib.nullcontext
        )
        self._latest_weights: list[weakref.ref[torch.Tensor]] = []

    def forget_trained_weights(self) -> None:
        """For after a backward pass: an update by hand, through `.data`, raises no version either."""
        _forget_copies(
            weight for each in self._latest_weights if (weight := each()) is not None and weight.requires_grad
        )

    def _place(self, position: int, value: Any) -> Any:
        # Dynamo passes Python floats as float64 scalars, which ops take from the CPU.
        if (
            not isinstance(value, torch.Tensor)
            or not value.is_cpu
            or (value.dtype == torch.float64 and not value.dim())
        ):
            return value
        upload = _upload_if_changed if position in self._weight_positions else _upload
        return upload(value, self._needs_whole_storages)

    def __call__(self, *inputs: Any) -> list[Any]:
        placed = [self._place(position, value) for position, value in enumerate(inputs)]
        self._latest_weights = [
            weakref.ref(inputs[each]) for each in self._weight_positions if _is_on(inputs[each], "cpu")
        ]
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
