"""Runs an encoder's calls on short texts as one plan. Calling its blocks would take the host longer than the GPU."""

import contextvars
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from torchwick._calls import route_calls
from torchwick._extension import native
from torchwick._hf.recordings import guard_of, traced_safely

_MOST_TOKENS = 1024
# Tracing takes as long as twenty calls, so later shapes do not push earlier ones out.
_MOST_SHAPES = 128
_SETTINGS = (type(None), bool, int, float, str)

_is_tracing = contextvars.ContextVar("is_tracing", default=False)
is_tracing = _is_tracing.get


def _is_on_device(value: Any) -> bool:
    return type(value) is Tensor and value.device.type == "webgpu" and value.numel() > 0


def _key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """None unless they are short tensors and plain settings."""
    key: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()):
        if type(value) in _SETTINGS:
            key.append((type(value), value))
        elif _is_on_device(value) and value.numel() <= _MOST_TOKENS:
            key.append((value.shape, value.dtype, value.device))
        else:
            return None
    return tuple(key)


def _may_replay(model: nn.Module) -> bool:
    """The stance is also how another trace keeps compiled code out."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    is_eager = torch._dynamo.eval_frame._stance.stance != "default"
    return not (torch.is_grad_enabled() or model.training or is_transformed or is_eager)


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass
class _Call:
    """A call of one shape. Its first run shows what it returns, and its second is traced."""

    structure: TreeSpec
    outputs: list[_Form | None]
    device: torch.device
    module: Any = None

    def replay(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module or native.Module({})
        # An instance keeps the weights alive, so none outlasts a call.
        instance = native.Instance(module, self.device)

        def bound(name: str, tensor: Tensor) -> Tensor:
            instance.bind(name, tensor)
            return tensor

        # A plan takes whole storages that lie apart.
        given = [
            bound(f"input {place}", each.clone(memory_format=torch.contiguous_format)) if type(each) is Tensor else each
            for place, each in enumerate((*args, *kwargs.values()))
        ]
        outputs = [
            form and bound(f"output {place}", form.empty(self.device)) for place, form in enumerate(self.outputs)
        ]

        def run(_: Tensor) -> None:
            result = model._call_impl(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            values, structure = tree_flatten(result)
            if structure != self.structure or _shapes_of(values) != _shapes_of(outputs):
                raise native.NotRecordableError("it returns something else under a trace")
            for output, value in zip(outputs, values, strict=True):
                if output is not None:
                    output.copy_(value)

        if self.module is None:
            token = _is_tracing.set(True)
            try:
                traced_safely(model, lambda: instance.trace("call", run, options=native.CompileOptions()))
            finally:
                _is_tracing.reset(token)
        instance.run("call")
        self.module = module
        return tree_unflatten(outputs, self.structure)


def _shapes_of(values: list[Any]) -> list[Any]:
    return [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in values]


def _call_that_gave(result: Any) -> _Call | None:
    values, structure = tree_flatten(result)
    tensors = [each for each in values if each is not None]
    if not all(map(_is_on_device, tensors)) or len({each.device for each in tensors}) != 1:
        return None
    outputs = [
        None if each is None else _Form(each.shape, torch.empty_like(each).stride(), each.dtype) for each in values
    ]
    return _Call(structure, outputs, tensors[0].device)


class _ShortCalls:
    def __init__(self) -> None:
        self._guard: Any = None
        # None for those that cannot be traced.
        self._calls: dict[Hashable, _Call | None] = {}
        self._lock = threading.Lock()

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        key = _key_of(args, kwargs) if _may_replay(model) else None
        if key is None or (key in self._calls and self._calls[key] is None):
            return model._call_impl(*args, **kwargs)
        with self._lock:
            if call := self._call_for(model, key):
                try:
                    return call.replay(model, args, kwargs)
                except RuntimeError:
                    # The usual call either works where a trace does not, or raises the model's own error.
                    if call.module is not None:
                        raise
                    self._calls[key] = None
        result = model._call_impl(*args, **kwargs)
        with self._lock:
            if key not in self._calls and len(self._calls) < _MOST_SHAPES:
                self._forget_if_changed(model)
                self._calls[key] = _call_that_gave(result) if self._guard.is_complete else None
        return result

    def _call_for(self, model: nn.Module, key: Hashable) -> _Call | None:
        if key in self._calls:
            self._forget_if_changed(model)
        return self._calls.get(key)

    def _forget_if_changed(self, model: nn.Module) -> None:
        guard = guard_of(model)
        if self._guard is None or guard != self._guard:
            self._guard, self._calls = guard, {}


def replay_short_calls(model: nn.Module) -> None:
    route_calls(model, _ShortCalls())
