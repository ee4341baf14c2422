"""Stands in for the functions through which transformers' hybrid models run their recurrent layers.

Each stand-in has its original's arguments, and returns None for sizes that our kernels do not take.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from torchwick._decoding.step import Recurrence, Step, recorded_step
from torchwick._extension import native
from torchwick._hf import packing
from torchwick._hf.targets import runs_on_device

# The limits of csrc/ir/families.h.
_MOST_TAPS = 16
_LARGEST_DEPTH = 512
_NORM_EPSILON = 1e-6
# A state that decays by this is 0, so a packed sequence starts afresh.
_FORGETTING = -1e4
# For the functions that take several steps: the dimension of those.
_STEP_DIMS = {
    "causal_conv1d_fn": 2,
    "torch_chunk_gated_delta_rule": 1,
    "torch_recurrent_gated_delta_rule": 1,
    "chunk_kimi_delta_attention": 1,
    "recurrent_kimi_delta_attention": 1,
    "mamba2_chunk_scan": 1,
}


def _recorded_step(beside: Tensor) -> Step | None:
    step = recorded_step()
    return step and step.on(beside.device)


def _activated(outputs: Tensor, activation: str | None) -> Tensor:
    """Our kernels have the channels last, as the projections before them do."""
    activated: Tensor = outputs if activation is None else ACT2FN[activation](outputs)
    return activated.mT


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor | None:
    if weight.shape[1] > _MOST_TAPS:
        return None
    if dilation != 1:
        return _convolve_by_taps(None, hidden_states, weight, bias, activation, dilation)
    return _activated(torch.ops.torchwick.causal_conv(hidden_states.mT, weight, bias), activation)


def _convolve_one_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor | None:
    step = _recorded_step(hidden_states)
    learns = torch.is_grad_enabled() and (hidden_states.requires_grad or weight.requires_grad)
    if hidden_states.shape[2] != 1 or max(weight.shape[1], conv_state.shape[2]) > _MOST_TAPS or learns:
        if step is not None:
            raise native.NotRecordableError(f"its convolution has more than {_MOST_TAPS} taps")
        return None
    outputs, new_past = torch.ops.torchwick.causal_conv_step(hidden_states.mT, weight, bias, conv_state)
    conv_state.copy_(new_past if step is None else new_past.where(step.is_real[..., None], conv_state))
    return _activated(outputs, activation)


def _fits(key: Tensor, value: Tensor) -> bool:
    """The backward pass swaps the two."""
    return all(each.shape[-1] % 4 == 0 and each.shape[-1] <= _LARGEST_DEPTH for each in (key, value))


def _for_each(tokens: Tensor, gates: Tensor) -> Tensor:
    """Makes (rows, steps) broadcast to the gates, of which a head has one, or one for each element of its key."""
    return tokens.view(*tokens.shape, *[1] * (gates.dim() - 2))


def _only_real(gates: Tensor) -> Tensor:
    """A token that neither decays the state nor writes to it leaves no trace."""
    step = _recorded_step(gates)
    return gates if step is None or step.has_drafts else gates.where(_for_each(step.is_real, gates), 0)


def _restarting(log_decay: Tensor, starts: Tensor | None) -> Tensor:
    return log_decay if starts is None else log_decay.masked_fill(_for_each(starts, log_decay), _FORGETTING)


def _recur(
    query: Tensor, key: Tensor, value: Tensor, share: Tensor, log_decay: Tensor, erasure: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    """Each head writes that `share` of its value. Both runs widen and apply it themselves, which spares dispatches."""

    def stopped_after(count: Tensor) -> Tensor:
        counts = (torch.arange(key.shape[1], device=key.device) < count)[..., None]
        writes = (
            value.where(counts[..., None], 0) * share.float().where(counts, 0)[..., None],
            log_decay.where(counts if log_decay.dim() == 3 else counts[..., None], 0),
        )
        erases = None if erasure is None else erasure.float().where(counts, 0)
        state: Tensor = torch.ops.torchwick.recur(query, key, *writes, erases, *others)[1]
        return state

    writes, erases = value * share.float()[..., None], None if erasure is None else erasure.float()
    outputs, final = torch.ops.torchwick.recur(query, key, writes, log_decay, erases, *others)
    if (step := _recorded_step(key)) is not None:
        step.recurrences.append(Recurrence(final, stopped_after))
    return outputs, final


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor | None] | None:
    """transformers' state has a row for each element of a key, so it sees ours transposed."""
    given = query, key, value, g, beta, initial_state
    # Only a decay for a whole head has a backward pass.
    if g.dim() == 4 and torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in given):
        if starts is not None:
            raise packing.refusal("its delta rule has a decay for each channel, which is trained by transformers' code")
        return None
    if not _fits(key, value):
        return None
    share = _only_real(beta)
    outputs, final = _recur(
        *(query, key, value, share, _restarting(_only_real(g), starts), share),
        None if initial_state is None else initial_state.mT,
        key.shape[-1] ** -0.5,
        _NORM_EPSILON if use_qk_l2norm_in_kernel else None,
    )
    return outputs.to(query.dtype), final.mT if output_final_state else None


def _delta_rule_in_chunks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    starts: Tensor | None = None,
) -> Any:
    return _delta_rule(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, starts)


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return (functional.softplus(dt) if softplus else dt).float()


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    starts: Tensor | None = None,
) -> Any:
    """Mamba-2 is linear attention without an erasure, whose queries are C and whose keys are B."""
    if not _fits(B, hidden_states):
        return None
    dt = _only_real(_time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit))
    outputs, final = _recur(
        C, B, hidden_states, dt, _restarting(A.float() * dt, starts), None, initial_states, 1.0, None
    )
    if D is not None:
        outputs = outputs + D[..., None] * hidden_states.float()
    return (outputs, final) if return_final_states else outputs


def _mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
) -> Tensor | None:
    """Its callers repeat each head's time step and decay for all of the head's state."""
    repeats = (dt.stride(2), A.stride(1), A.stride(2), 0 if dt_bias is None else dt_bias.stride(1))
    if not _fits(B, hidden_states) or any(repeats) or (torch.is_grad_enabled() and hidden_states.requires_grad):
        if _recorded_step(hidden_states) is not None:
            raise native.NotRecordableError("its recurrence has a decay for each element of its state")
        return None
    dt = _only_real(_time_steps(dt[:, None, :, 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus))
    value = hidden_states[:, None]
    outputs, final = _recur(C[:, None], B[:, None], value, dt, A[:, 0, 0].float() * dt, None, state, 1.0, None)
    state.copy_(final)
    outputs = outputs[:, 0] if D is None else outputs[:, 0] + hidden_states * D
    return (outputs if z is None else outputs * functional.silu(z)).to(hidden_states.dtype)


STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _convolve_one_step,
    "torch_chunk_gated_delta_rule": _delta_rule_in_chunks,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule_in_chunks,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba2_selective_state_update": _mamba2_step,
}


def _convolve_by_taps(
    sequences: Tensor | None,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    """For what the kernel lacks: dilation, and packed `sequences`, where a tap reads nothing from an earlier one."""
    inputs, total = hidden_states.mT, torch.zeros((), device=weight.device) if bias is None else bias.float()
    for tap, factor in enumerate(weight.float().unbind(1)):
        back = (weight.shape[1] - 1 - tap) * dilation
        earlier = functional.pad(inputs, (0, 0, back, 0))[:, : inputs.shape[1]]
        if sequences is not None:
            is_own = functional.pad(sequences, (back, 0), value=-1)[:, : inputs.shape[1]] == sequences
            earlier = earlier.where(is_own[..., None], 0)
        total = total + earlier * factor
    return _activated(total.to(inputs.dtype), activation)


def _run_packed(ours: Callable[..., Any], sequences: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if ours is _convolve:
        return _convolve_by_taps(sequences, *args, **kwargs)
    starts = sequences.diff(prepend=sequences[:, :1]) != 0
    if (result := ours(*args, **kwargs, starts=starts)) is None:
        raise packing.refusal("its heads have a size that the kernels do not take")
    return result


def _first_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


def ours_or(usual: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Layers hand down all of the model's keywords. Those that `usual` does not name have no effect there either."""
    ours = STAND_INS[name]
    known = tuple(each for each in inspect.signature(ours).parameters if each != "starts")
    # The `kernels` package wraps a function in a module.
    parameters = inspect.signature(getattr(usual, "forward", usual)).parameters.values()
    named = tuple(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
    if named[: len(known)] != known[: len(named)]:
        raise TypeError(f"{name} takes {named}, where its stand-in takes {known}")
    unknown = tuple(each for each in named[len(known) :] if each not in packing.KEYWORDS)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [*unknown[: max(len(args) - len(known), 0)], *(each for each in unknown if each in kwargs)]
        if given and recorded_step() is not None:
            raise native.NotRecordableError(f"its {name} takes `{given[0]}`")
        own, first = {key: value for key, value in kwargs.items() if key in known}, _first_of(args, kwargs)
        if name in _STEP_DIMS and recorded_step() is None:
            sequences = packing.sequences_in(kwargs, len(first), first.shape[_STEP_DIMS[name]], first.device)
            if sequences is not None and given:
                raise packing.refusal(f"its {name} takes `{given[0]}`")
            if sequences is not None:
                return _run_packed(ours, sequences, args, own)
        return None if given else ours(*args, **own)

    @functools.wraps(usual)
    def choose(*args: Any, **kwargs: Any) -> Any:
        first = _first_of(args, kwargs)
        takes_it = runs_on_device(first) and first.dtype != torch.float64 and first.numel() > 0
        result = run(args, kwargs) if takes_it else None
        return usual(*args, **kwargs) if result is None else result

    return choose
