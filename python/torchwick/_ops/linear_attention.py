"""What the ops of linear attention need from Python: their shapes, and their backward passes.

`csrc/ir/families.h` says what they compute.
"""

from typing import Any

import torch
from torch import Tensor

from torchwick._ops import recurrence_gradients

_library = torch.library.Library("torchwick", "FRAGMENT")


def _save_recurrence(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.norm_epsilon = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.set_materialize_grads(False)


def _differentiate_recurrence(ctx: Any, to_outputs: Tensor | None, to_final: Any) -> tuple[Tensor | None, ...]:
    *given, outputs, final = ctx.saved_tensors
    if given[3].dim() == 4:
        raise NotImplementedError("recur: a decay for each element of a key has no backward pass")
    to_outputs = torch.zeros_like(outputs) if to_outputs is None else to_outputs
    options = ctx.scale, ctx.norm_epsilon
    found = iter(torch.ops.torchwick.recur_backward(to_outputs, to_final, *given, outputs, final, *options))
    return *(each if each is None else next(found) for each in given), None, None


def _gradient_shapes(to_outputs: Tensor, to_final: Any, *others: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in others[:6] if each is not None]


def _recurrence_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, _steps, heads, depth = value.shape
    state = (batch, heads, depth, key.shape[3])
    return value.new_empty(value.shape, dtype=torch.float32), value.new_empty(state, dtype=torch.float32)


def _save_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_convolution(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weight, bias = ctx.saved_tensors
    to_inputs = torch.ops.torchwick.causal_conv(gradient.flip(1), weight, None).flip(1)
    to_weight = to_bias = None
    if ctx.needs_input_grad[1]:
        steps, taps = inputs.shape[1], weight.shape[1]
        padded = torch.nn.functional.pad(inputs.float(), (0, 0, taps - 1, 0))
        sums = [(gradient * padded[:, tap : tap + steps]).sum((0, 1)) for tap in range(taps)]
        to_weight = torch.stack(sums, dim=1).to(weight.dtype)
    if bias is not None and bias.requires_grad:
        to_bias = gradient.sum((0, 1), dtype=torch.float32).to(bias.dtype)
    return to_inputs, to_weight, to_bias


def register() -> None:
    library = torch.library
    library.register_fake("torchwick::recur", _recurrence_shapes)
    library.register_autograd("torchwick::recur", _differentiate_recurrence, setup_context=_save_recurrence)
    # As an op, it is traced only once its sizes are known.
    _library.define(
        "recur_backward(Tensor to_outputs, Tensor? to_final, Tensor query, Tensor key, Tensor value, Tensor log_decay, "
        "Tensor? erasure, Tensor? state, Tensor outputs, Tensor final, float scale, float? norm_epsilon) -> Tensor[]"
    )
    _library.impl("recur_backward", recurrence_gradients.gradients, "PrivateUse1")
    library.register_fake("torchwick::recur_backward", _gradient_shapes)
    library.register_fake("torchwick::causal_conv", lambda inputs, *_: inputs.new_empty(inputs.shape))
    library.register_autograd("torchwick::causal_conv", _differentiate_convolution, setup_context=_save_convolution)
    library.register_fake(
        "torchwick::causal_conv_step",
        lambda inputs, weight, bias, past: (inputs.new_empty(inputs.shape), past.new_empty(past.shape)),
    )
