"""Logits that are computed only if something other than their loss reads them.

A model's own `forward` goes on to scale, cast and reshape its logits, and takes their cross-entropy. These only note
the first, and fuse the last with the output layer. Any other use computes them, once.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from torchwick._calls import route_calls
from torchwick._extension import native
from torchwick._training.loss import summed_loss

_FEWEST_LOGITS = 2**20
_SCALING = ("mul", "__mul__", "__rmul__", "div", "__truediv__")
# What a tensor's shape answers.
_QUESTIONS = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "is_floating_point")
_WATCHING = ("retain_grad", "register_hook", "grad")


@dataclasses.dataclass(frozen=True)
class _Recipe:
    # The hidden states, and the output layer's weight and bias.
    inputs: tuple[Tensor, Tensor, Tensor | None]
    autocast: torch.dtype | None
    has_gradient: bool
    # Elementwise, in their order.
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    # What the logits are cast to at last.
    dtype: torch.dtype | None = None
    # Shared by all that come of one call.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def project(self, *inputs: Any) -> Tensor:
        with torch.autocast("webgpu", self.autocast, enabled=self.autocast is not None):
            logits = functional.linear(*inputs)
            for step in self.steps:
                logits = step(logits)
        return logits

    def compute(self, *inputs: Any) -> Tensor:
        logits = self.project(*inputs)
        return logits.to(self.dtype or logits.dtype)


class _Deferring(torch.autograd.Function):
    """Gives deferred logits their true place in the graph, for whatever takes them without asking."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *_inputs: Any) -> Tensor:
        ctx.recipe = recipe
        return DeferredLogits(recipe)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), ctx.recipe.inputs)
            learned = [each for each in inputs if each is not None and each.requires_grad]
            gradients = list(torch.autograd.grad(ctx.recipe.compute(*inputs), learned, gradient))
        return None, *(gradients.pop(0) if learns else None for learns in ctx.needs_input_grad[1:])


def _deferred(recipe: _Recipe) -> Tensor:
    logits: Tensor = _Deferring.apply(recipe, *recipe.inputs)
    return logits


def _then(recipe: _Recipe, name: str, args: tuple[Any, ...], func: Any) -> _Recipe | None:
    """The recipe for what a function makes of the logits, if there is one."""
    hidden, weight, bias = recipe.inputs
    sizes = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    if name == "contiguous" and not args:
        return recipe
    if name == "float":
        return dataclasses.replace(recipe, dtype=torch.float32)
    if name in ("view", "reshape") and len(sizes) > 1 and sizes[-1] == len(weight):
        return dataclasses.replace(recipe, inputs=(hidden.reshape(*sizes[:-1], hidden.shape[-1]), weight, bias))
    if name == "tanh" or (name in _SCALING and len(args) == 1 and isinstance(args[0], int | float)):
        dtype = recipe.dtype
        return dataclasses.replace(recipe, steps=(*recipe.steps, lambda x: func(x.to(dtype or x.dtype), *args)))
    return None


def _fused_loss(recipe: _Recipe, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    call = inspect.signature(functional.cross_entropy).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    _, targets, ignored, reduction = (given.pop(name) for name in ("input", "target", "ignore_index", "reduction"))
    is_plain = all(each is None or (type(each) is float and each == 0) for each in given.values())
    has_rows = targets.dtype == torch.long and targets.shape == recipe.inputs[0].shape[:-1] and targets.dim() == 1
    if not (is_plain and has_rows and recipe.dtype == torch.float32 and reduction in ("sum", "mean")):
        return None
    recipe.notes["was_fused"] = True
    total = summed_loss(recipe.project, targets, ignored, *recipe.inputs)
    return total if reduction == "sum" else total / (targets != ignored).sum()


class DeferredLogits(Tensor):
    _recipe: _Recipe
    _logits: Tensor | None

    @staticmethod
    def __new__(cls, recipe: _Recipe) -> "DeferredLogits":
        hidden, weight, _ = recipe.inputs
        dtype = recipe.dtype or recipe.autocast or hidden.dtype
        logits = Tensor._make_wrapper_subclass(
            cls, (*hidden.shape[:-1], len(weight)), dtype=dtype, device=hidden.device
        )
        logits._recipe, logits._logits = recipe, None
        return logits

    def _computed(self) -> Tensor:
        if self._logits is None:
            if self._recipe.inputs[1]._version != self._recipe.notes["version"]:
                raise RuntimeError("the output layer has changed since these logits were asked for; read them before")
            # They may be changed in place from now on, so no recipe stands for them.
            self._recipe.notes["was_read"] = True
            with torch.inference_mode(False), torch.set_grad_enabled(self._recipe.has_gradient):
                self._logits = self._recipe.compute(*self._recipe.inputs)
        return self._logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A property arrives as the `__get__` of its descriptor.
        name, kwargs = (func.__self__ if func.__name__ == "__get__" else func).__name__, kwargs or {}
        if args and isinstance(first := args[0], cls) and "was_read" not in first._recipe.notes:
            if name in _QUESTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func is functional.cross_entropy and (loss := _fused_loss(first._recipe, args, kwargs)) is not None:
                return loss
            if not kwargs and (recipe := _then(first._recipe, name, args[1:], func)):
                return _deferred(recipe)

        def computed(logits: DeferredLogits) -> Tensor:
            if name in _WATCHING and "was_fused" in logits._recipe.notes:
                raise RuntimeError("a loss from `labels` has no gradient for its logits; compute it from them yourself")
            return logits._computed()

        args, kwargs = tree_map_only(cls, computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda each: each._computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_worth_deferring(layer: nn.Linear, hidden: Any) -> bool:
    if type(hidden) is not Tensor or hidden.device.type != "webgpu" or hidden.dtype == torch.float64:
        return False
    rows, weight = hidden.shape[:-1].numel(), layer.weight
    if rows * layer.out_features < _FEWEST_LOGITS or (weight.requires_grad and rows <= layer.in_features):
        return False
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    is_plain = not any(hooks) and "forward" not in vars(layer) and type(weight) is nn.Parameter
    return is_plain and not (weight.is_inference() or torch.is_inference_mode_enabled())


def _as_it_is_now(weight: Any) -> Any:
    """The logits may be read after the optimizer's step."""
    learns = weight is not None and weight.requires_grad and not native.block_format(weight)
    return weight.clone() if learns else weight


def _call(layer: nn.Linear, /, *args: Any, **kwargs: Any) -> Any:
    # The model's `forward` is three frames up.
    if len(args) != 1 or not _is_worth_deferring(layer, args[0]) or sys._getframe(3).f_locals.get("labels") is None:
        return layer._call_impl(*args, **kwargs)
    inputs = args[0], _as_it_is_now(layer.weight), _as_it_is_now(layer.bias)
    autocast = torch.get_autocast_dtype("webgpu") if torch.is_autocast_enabled("webgpu") else None
    return _deferred(_Recipe(inputs, autocast, torch.is_grad_enabled(), notes={"version": inputs[1]._version}))


def defer_logits(model: Any) -> None:
    """From then on, a call of the model that has `labels` fuses its output layer with its loss."""
    if type(layer := model.get_output_embeddings()) is nn.Linear:
        route_calls(layer, _call)
