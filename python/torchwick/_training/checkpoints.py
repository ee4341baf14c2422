"""Moves a layer's checkpoint into its graph, where that does what transformers' function would.

The backward plan then repeats only what its gradients need, and frees each value after its last use.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchwick import _device
from torchwick._weights import quantized

# These choose how a checkpoint works, and not what it computes.
_USUAL_OPTIONS = {"use_reentrant", "preserve_rng_state"}


@functools.cache
def _is_transformers_offloading(function: Callable[..., Any]) -> bool:
    is_theirs = inspect.isfunction(function) and function.__module__ == "transformers.modeling_utils"
    return is_theirs and "save_on_cpu" in function.__code__.co_names


def can_move_into_graph(function: Any) -> bool:
    if not isinstance(function, functools.partial) or not function.keywords.keys() <= _USUAL_OPTIONS:
        return False
    return function.func is checkpoint or _is_transformers_offloading(function.func)


@contextlib.contextmanager
def saving_as(function: Any, hidden: Tensor) -> Iterator[None]:
    """If the function offloads, the hidden states are saved in host memory, which the GPU writes and reads itself."""
    if function.func is checkpoint:
        yield
        return
    # What is saved keeps these functions.
    address = hidden.untyped_storage().data_ptr()

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        if tensor.untyped_storage().data_ptr() != address or not tensor.is_contiguous():
            return tensor.detach(), False
        try:
            with _device.device(tensor.device):
                return quantized.empty(tensor.shape, tensor.dtype, in_host=True).copy_(tensor), True
        except torch.OutOfMemoryError:
            return tensor.cpu(), True

    device = hidden.device

    def unpack(saved: tuple[Tensor, bool]) -> Tensor:
        return saved[0].to(device, copy=True) if saved[1] else saved[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
