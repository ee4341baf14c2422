"""Spreads a model's layers over several GPUs, in runs of neighbours. All else stays on the first, its *home*.

Hooks carry tensors to a layer and back. `torch.save` of a model stores their names.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from torchwick import _device

# By a tensor's id and a device: the tensor, which keeps that id in use, and its copy.
_copies: ContextVar[dict[Any, tuple[Tensor, Tensor]] | None] = ContextVar("torchwick_copies", default=None)


def devices_for(device_map: str | None) -> tuple[int, ...]:
    """Home comes first. A GPU of another kind, such as the one inside a laptop's CPU, would only hold the others up."""
    if device_map not in (None, "auto"):
        raise ValueError(f"device_map takes 'auto', or None for the current device alone, not {device_map!r}")
    home = _device.current_device()
    others = [each for each in range(_device.device_count()) if each != home] if device_map else []
    kind_of = {each: _device.get_device_properties(each).kind for each in (home, *others) if others}
    return home, *(each for each in others if kind_of[each] == kind_of[home])


def _layers_of(model: Any) -> Sequence[nn.Module]:
    count = model.config.get_text_config().num_hidden_layers
    stacks = [each for each in model.get_decoder().children() if isinstance(each, nn.ModuleList) and len(each) == count]
    weights = [weight for stack in stacks for layer in stack for weight in layer.parameters()]
    if len(stacks) != 1 or len(set(weights)) < len(weights):
        raise ValueError("device_map needs a model with one list of layers, each with weights of its own; leave it out")
    return list(stacks[0])


def _units_of(model: Any) -> list[Sequence[nn.Module]]:
    """Layers that attend to an earlier one's keys stay with it. It is the last of its kind that has keys."""
    config, layers = model.config.get_text_config(), _layers_of(model)
    sharing = getattr(config, "num_kv_shared_layers", 0)
    last_of_kind = {kind: number for number, kind in enumerate(config.layer_types[:-sharing])} if sharing else {}
    first = min(last_of_kind.values(), default=len(layers) - 1)
    return [*([layer] for layer in layers[:first]), layers[first:]]


def share_out(model: Any, sizes: Mapping[str, int], budgets: Mapping[int, int]) -> dict[str, int]:
    """The device of each weight in `sizes`. Each device fills about the same share of its budget."""
    devices = list(budgets)
    chosen = dict.fromkeys(sizes, devices[0])
    if len(devices) == 1:
        return chosen
    names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in sizes}
    units = [
        [names[each] for layer in unit for each in (*layer.parameters(), *layer.buffers()) if each in names]
        for unit in _units_of(model)
    ]
    limits = list(itertools.accumulate(max(budget, 1) for budget in budgets.values()))
    total = sum(sizes.values())
    filled = total - sum(sizes[name] for unit in units for name in unit)
    for unit in units:
        size = sum(sizes[name] for name in unit)
        middle, filled = (filled + size / 2) / total * limits[-1], filled + size
        chosen |= dict.fromkeys(unit, devices[sum(limit < middle for limit in limits[:-1])])
    return chosen


@contextlib.contextmanager
def copying_each_tensor_once() -> Iterator[None]:
    """For one forward pass, in which every layer gets the same positions."""
    entered = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(entered)


def _carried(value: Any, device: torch.device) -> Any:
    """A dictionary stays as it is, since layers leave things in it for each other."""
    if type(value) in (tuple, list):
        return type(value)(_carried(each, device) for each in value)
    if not isinstance(value, Tensor) or value.device == device or value.device.type != device.type:
        return value
    if (copies := _copies.get()) is None:
        return value.to(device)
    if (id(value), device) not in copies:
        copies[id(value), device] = value, value.to(device)
    return copies[id(value), device][1]


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def carry_inputs(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    device = _device_of(layer)
    return _carried(args, device), {name: _carried(value, device) for name, value in kwargs.items()}


class CarryHome:
    def __init__(self, at_home: nn.Module) -> None:
        self.at_home = at_home

    def __call__(self, _layer: nn.Module, _inputs: Any, outputs: Any) -> Any:
        return _carried(outputs, _device_of(self.at_home))


def _move(module: nn.Module, device: torch.device, of_layers: Mapping[nn.Module, torch.device]) -> None:
    device = of_layers.get(module, device)
    for child in module.children():
        _move(child, device, of_layers)
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def settle(model: Any, devices: Sequence[int]) -> Any:
    """Moves what is not on a device yet. Each layer goes where its weights have been put."""
    home = torch.device("webgpu", devices[0])
    if len(devices) == 1:
        return model.to(home)
    layers = _layers_of(model)
    away = {layer: _device_of(layer) for layer in layers if _device_of(layer) != home}
    _move(model, home, away)
    for layer in away:
        if carry_inputs not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(carry_inputs, with_kwargs=True)
    if away and not any(isinstance(hook, CarryHome) for hook in layers[-1]._forward_hooks.values()):
        layers[-1].register_forward_hook(CarryHome(model.get_input_embeddings()))
    return model
