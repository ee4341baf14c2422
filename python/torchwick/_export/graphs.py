"""What a model does, traced once for all variants, and the names of the memory that it uses."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchwick import _device
from torchwick._extension import native
from torchwick._weights.adapter_layers import tensors_held_by


def twin_of(model: nn.Module) -> nn.Module:
    """In evaluation mode, and over the same weights. Moving it to the device leaves the user's model where it is."""
    shared: dict[int, Any] = {}
    for value in tensors_held_by(model):
        is_parameter = isinstance(value, nn.Parameter)
        shared[id(value)] = nn.Parameter(value.data, requires_grad=False) if is_parameter else value.detach()
    return copy.deepcopy(model, shared).eval()


class _FailedOp(TorchDispatchMode):
    op: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except Exception:
            self.op = func
            raise


def refusal(model: nn.Module, error: Exception, attempt: Callable[[], object]) -> Exception:
    """The error for a model that could not be traced. Watching ops may change their paths, so it takes another try."""
    if isinstance(error, torch.OutOfMemoryError):
        return error
    reason = str(error).strip().partition("\n")[0] or repr(error)
    with _FailedOp() as failed, contextlib.suppress(Exception):  # type: ignore[no-untyped-call]
        attempt()
    if failed.op is not None:
        reason = f"{failed.op.name()} cannot be part of a plan ({reason})"
    return ValueError(f"cannot export {type(model).__name__}: {reason}")


class Graph(NamedTuple):
    traced: Any
    options: Any
    # The names of its arguments.
    arguments: list[str]


class Graphs:
    """`variables` start as zeros in the browser. All other memory that a graph uses is a weight, and is stored.

    A name that is not the model's own starts with "@".
    """

    def __init__(self, model: nn.Module, variables: dict[str, Tensor]) -> None:
        self.variables = variables
        self.by_name: dict[str, Graph] = {}
        self.memory: dict[str, Any] = {}
        named = [*model.named_buffers(), *model.named_parameters(), *variables.items()]
        self._names = {tensor.untyped_storage().data_ptr(): name for name, tensor in named}

    def add(self, name: str, function: Callable[[], object], options: Any = None) -> str:
        """Returns the name, which its plan has too."""
        traced = native.TracedFunction(function, torch.device("webgpu", _device.current_device()))
        names = [self._names.setdefault(each.address, f"@constant.{len(self._names)}") for each in traced.arguments]
        self.memory.update(zip(names, traced.arguments, strict=True))
        self.by_name[name] = Graph(traced, options or native.CompileOptions(), names)
        return name

    def module_for(self, capabilities: Any, profile: str) -> Any:
        module = native.ExportedModule()
        for name, graph in self.by_name.items():
            module.add(name, graph.traced, graph.arguments, capabilities, profile, graph.options)
        return module

    def weights(self) -> dict[str, Any]:
        return {name: memory for name, memory in self.memory.items() if name not in self.variables}

    def sizes(self) -> dict[str, int]:
        """In bytes. The runtime may write a variable that no graph reads."""
        unread = {name: tensor.nbytes for name, tensor in self.variables.items()}
        return unread | {name: len(memory.bytes) for name, memory in self.memory.items()}
