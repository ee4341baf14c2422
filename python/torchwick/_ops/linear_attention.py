"""What the ops of linear attention need from Python: their shapes, and their backward passes.

`csrc/ir/families.h` says what they compute. A recurrence's gradient is a few more recurrences, so no state of an
earlier step is ever stored.
"""

from typing import Any

import torch
from torch import Tensor


def _recur(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, erasure: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = torch.ops.torchwick.recur(query, key, value, log_decay, erasure, state, 1.0, None)
    return outputs


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _of_next_step(steps: Tensor) -> Tensor:
    return torch.cat([steps[:, 1:], torch.zeros_like(steps[:, :1])], dim=1)


def _backwards(
    main: tuple[Tensor, Tensor, Tensor], log_decay: Tensor, state: Tensor, correction: tuple[Tensor, ...] | None
) -> tuple[Tensor, Tensor]:
    """Runs from the last step to the first. `main` has the query, key and value of each step.

    A `correction` is a second step after each: its key, its value, and its erasure, if it has one.
    """
    inputs = [each.flip(1) for each in (*main, _of_next_step(log_decay))]
    if correction is None:
        outputs, state = _recur(inputs[0], inputs[1], inputs[2], inputs[3], None, state)
        return outputs.flip(1), state

    def in_turns(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], dim=2).flatten(1, 2)

    key, value, *erasure = (each.flip(1) for each in correction)
    nothing = torch.zeros_like(log_decay)
    query, key, value, decay = map(in_turns, inputs, (key, key, value, nothing))
    outputs, state = _recur(query, key, value, decay, in_turns(nothing, erasure[0]) if erasure else None, state)
    return outputs[:, ::2].flip(1), state


def _plain_gradients(
    inputs: list[Tensor], erasure: Tensor | None, initial: Tensor, to_outputs: Tensor, to_final: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """For the query, key, value, erasure and initial state, where nothing is scaled or shared."""
    query, key, value, log_decay = inputs
    decay = log_decay.exp()[..., None]
    # What a step writes is its value, less what its erasure takes of what the state recalls for its key.
    written, erased = value, None
    if erasure is not None:
        later, _ = _recur(_of_next_step(key), key, value, log_decay, erasure, initial)
        first = _dot(initial, key[:, 0, :, None]).squeeze(-1)
        recalled = decay * torch.cat([first[:, None], later[:, :-1]], dim=1)
        written = value - erasure[..., None] * recalled
        erased = (key, torch.zeros_like(value), erasure)
    to_value, to_initial = _backwards((key, query, to_outputs), log_decay, to_final, erased)
    to_initial = to_initial * decay[:, 0, :, None]

    # With keys and values in each other's places, a recurrence runs on the transposed state.
    to_query, _ = _recur(to_outputs, written, key, log_decay, None, initial.mT)
    if erasure is None:
        to_key, _ = _backwards((written, to_outputs, query), log_decay, to_final.mT, None)
        return to_query, to_key, to_value, None, to_initial
    to_key, _ = _backwards((written, to_outputs, query), log_decay, to_final.mT, (to_value, -erasure[..., None] * key))
    after_write, _ = _recur(to_value, written, key, log_decay, None, initial.mT)
    to_key = to_key - erasure[..., None] * (after_write - key * _dot(written, to_value))
    return to_query, to_key, to_value, -_dot(to_value, recalled).squeeze(-1), to_initial


def _save_recurrence(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.norm_epsilon = inputs
    ctx.save_for_backward(*tensors, *output)


def _differentiate_recurrence(ctx: Any, to_outputs: Tensor, to_final: Tensor) -> tuple[Tensor | None, ...]:
    *given, outputs, final = ctx.saved_tensors
    if given[3].dim() == 4:
        raise NotImplementedError("recur: a decay for each element of a key has no backward pass")
    query, key, value, log_decay = (each.float() for each in given[:4])
    erasure, initial = (each if each is None else each.float() for each in given[4:])
    sharing = value.shape[2] // key.shape[2]
    to_outputs, to_final = to_outputs.float(), to_final.float()

    def factor_of(vectors: Tensor) -> Any:
        return 1.0 if ctx.norm_epsilon is None else (_dot(vectors, vectors) + ctx.norm_epsilon).rsqrt()

    def before_scaling(gradient: Tensor, vectors: Tensor) -> Tensor:
        gradient, factor = gradient.unflatten(2, (-1, sharing)).sum(3), factor_of(vectors)
        if ctx.norm_epsilon is not None:
            gradient = gradient - vectors * _dot(vectors, gradient) * factor * factor
        scaled: Tensor = gradient * factor
        return scaled

    query_each, key_each = ((each * factor_of(each)).repeat_interleave(sharing, dim=2) for each in (query, key))
    to_query, to_key, to_value, to_erasure, to_initial = _plain_gradients(
        [query_each * ctx.scale, key_each, value, log_decay],
        *(erasure, torch.zeros_like(final) if initial is None else initial, to_outputs, to_final),
    )
    # A step's decay scales all that is read from then on, but for what is written from then on.
    balance = (_dot(to_outputs, outputs) - _dot(to_value, value)).squeeze(-1)
    to_log_decay = balance.flip(1).cumsum(1).flip(1) + (to_final * final).sum((2, 3))[:, None]

    to_query, to_key = before_scaling(to_query * ctx.scale, query), before_scaling(to_key, key)
    gradients = zip((to_query, to_key, to_value, to_log_decay, to_erasure, to_initial), given, strict=True)
    return *(None if ours is None or each is None else ours.to(each.dtype) for ours, each in gradients), None, None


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
    library.register_fake("torchwick::causal_conv", lambda inputs, *_: inputs.new_empty(inputs.shape))
    library.register_autograd("torchwick::causal_conv", _differentiate_convolution, setup_context=_save_convolution)
    library.register_fake(
        "torchwick::causal_conv_step",
        lambda inputs, weight, bias, past: (inputs.new_empty(inputs.shape), past.new_empty(past.shape)),
    )
