"""Turns PEFT's layers into the plain ones that compute the same. The model's own stay as they are."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchwick._weights.adapter_layers import adapters_applied_by, is_adapter_layer, tensors_held_by

# Of a layer's output, beside what its dtype rounds away.
_MOST_ERROR = 0.005


class Call(NamedTuple):
    args: Any
    kwargs: Any
    output: Any


def in_use(module: Any) -> Any:
    """The module that runs in this one's place. It is one of PEFT's only if it has an adapter to apply."""
    if "modules_to_save" in module._modules:
        names = [name for name in module.active_adapters if name in module.modules_to_save]
        is_replaced = names and not module.disable_adapters
        return in_use(module.modules_to_save[names[0]] if is_replaced else module.original_module)
    if "token_adapter" in module._modules:
        return in_use(module.token_adapter)
    return in_use(module.base_layer) if is_adapter_layer(module) and not adapters_applied_by(module) else module


def without_adapters(module: Any) -> Any:
    while hasattr(type(module), "adapter_layer_names"):
        module = module.base_layer if is_adapter_layer(module) else module.original_module
    return module


@contextlib.contextmanager
def recording_calls(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, Call]]:
    calls: dict[nn.Module, Call] = {}

    def record(layer: nn.Module, *call: Any) -> None:
        # The model may go on to change these in place.
        calls[layer] = Call(*pytree.tree_map_only(Tensor, Tensor.clone, call))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        yield calls


def _copy_of(layer: nn.Module) -> nn.Module:
    """`deepcopy` refuses a view of a parameter."""
    views: dict[int, Any] = {id(each): each.detach() for each in tensors_held_by(layer) if not each.is_leaf}
    return copy.deepcopy(layer, views)


def _merge_in_place(module: Any) -> Any:
    layer = in_use(module)
    if not is_adapter_layer(layer):
        return layer
    layer.base_layer = _merge_in_place(layer.base_layer)
    layer.merge(adapter_names=adapters_applied_by(layer))
    return layer.base_layer


def _is_close(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor) or not expected.is_floating_point():
        return True
    share = _MOST_ERROR + 2 * torch.finfo(expected.dtype).eps
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return bool((actual - expected).norm() <= share * expected.norm())


@torch.no_grad()
def merged(path: str, layer: Any, call: Call) -> Any:
    """PEFT's merge is not always what its layer computes, so the result must repeat a call of that layer."""
    refusal = f"this model cannot be written as GGUF: {path} cannot be merged with {adapters_applied_by(layer)}"
    try:
        plain = _merge_in_place(_copy_of(layer)).eval()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{refusal}: {error}") from error
    output = plain(*call.args, **call.kwargs)
    if not all(map(_is_close, pytree.tree_leaves(output), pytree.tree_leaves(call.output))):
        raise ValueError(f"{refusal}: PEFT's merge computes something else than its layer")
    return plain
