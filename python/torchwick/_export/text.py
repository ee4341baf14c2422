"""Traces generation for one sequence: its forward passes, the plans that choose a token, and those of snapshots."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.model import Extras
from torchwick._decoding.paging import Slots
from torchwick._decoding.state import State
from torchwick._decoding.step import Step
from torchwick._end_tokens import end_tokens_of
from torchwick._export.graphs import Graphs, refusal, twin_of
from torchwick._extension import core, native
from torchwick._hf.forward import Forward
from torchwick._hf.generation import takes_fast_path
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._hf.traits import sampling_of
from torchwick._weights import tables, writable
from torchwick._weights.adapter_layers import adapters_applied_by, is_adapter_layer
from torchwick._weights.placement import generating_model, optimize

_FEW_KEYS: int = core.Config().few_keys
# Paged attention binds a layer's whole cache, and the specification promises no larger binding.
_LARGEST_BINDING = 128 * 2**20
_LONGEST = 2**20


def check(model: Any, max_length: int) -> None:
    try:
        inner = generating_model(model, "export")
    except TypeError as error:
        raise TypeError(f"{error}; any other module needs `example_inputs`") from None
    if reason := writable.refusal_of(model):
        raise ValueError(f"cannot export {type(inner).__name__}: {reason}")
    if tables.has_host_table(inner):
        raise ValueError(f"cannot export {type(inner).__name__}: it has a table that is too large for a GPU")
    if type(max_length) is not int or not 2 <= max_length <= _LONGEST:
        raise ValueError(f"max_length is {max_length!r}; it must be a whole number from 2 to {_LONGEST}")
    if writable.head_of(inner) is not None:
        warnings.warn("the model's MTP head is left out, which changes no reply: a page makes no drafts", stacklevel=2)


def _zeros(*sizes: int, dtype: torch.dtype = torch.long, device: str = "webgpu") -> Tensor:
    return torch.zeros(sizes, dtype=dtype, device=device)


def _merge_trained_tokens(twin: Any) -> None:
    """Unmerged, PEFT's layer copies its table in each call, and no plan can do that. Tied layers stay tied."""
    tables: dict[tuple[int, int], torch.nn.Parameter] = {}
    layer: Any
    for layer in filter(is_adapter_layer, twin.modules()):
        if "trainable_tokens_delta" in layer._modules and (names := adapters_applied_by(layer)):
            base = layer.get_base_layer()
            # The merge gives this parameter new memory, and leaves the user's alone.
            own = torch.nn.Parameter(base.weight.data, requires_grad=False)
            base.weight = tables.setdefault((base.weight.data_ptr(), id(layer.trainable_tokens_delta)), own)
            layer.merge(adapter_names=names)


def _chunks_change_nothing(model: Any) -> bool:
    """Code from outside transformers may mix a prompt's tokens, or single out its last. Rounding is allowed for."""
    tokens = (
        torch.arange(core.FEW_CHUNK_WIDTHS[0], device=model.device)[None] % model.config.get_text_config().vocab_size
    )
    first = model(input_ids=tokens[:, :3], use_cache=True)
    rest = model(input_ids=tokens[:, 3:], **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]})
    whole, chunked = model(input_ids=tokens).logits.float(), torch.cat([first.logits, rest.logits], dim=1).float()
    return bool((chunked - whole).norm() <= max(8 * torch.finfo(model.dtype).eps, 0.005) * whole.norm())


def _on_fast_path(model: Any) -> tuple[Any, Forward]:
    inner = twin_of(generating_model(model, "export"))
    _merge_trained_tokens(inner)
    optimize(inner)
    forward = Forward(inner, _zeros(1, 1, device="cpu"))
    if not takes_fast_path(inner):
        raise NeedsSlowLoopError("it overrides a step of transformers' generate()")
    if forward.has_unknown_code and not _chunks_change_nothing(inner):
        raise NeedsSlowLoopError("its results depend on how a prompt is cut into chunks, as a page must cut it")
    return inner, forward


class _Generation:
    """Each public method is the body of a plan. docs/export-format.md says what the variables hold.

    The text has the first row of any recurrent state, and its snapshot the second.
    """

    def __init__(self, forward: Forward, model: Any, end_tokens: list[int], max_length: int) -> None:
        config, self._model = model.generation_config, forward
        self.state = State.contiguous(forward.shapes, forward.layer_devices, 1, 1, spare_slots=None, snapshots=1)
        self.state.grow(core.round_up_coarsely(max_length, _FEW_KEYS))
        fits = all(tensor.nbytes <= _LARGEST_BINDING for tensor in self.state.cache_tensors().values())
        self.is_paged = fits and self.state.capacity <= self.state.most_bound_slots
        self._tokens, self._chunk, self._ended = _zeros(1, core.FEW_CHUNK_WIDTHS[-1]), _zeros(2), _zeros(1, 1)
        self._length, self._logits = _zeros(1), _zeros(1, forward.vocabulary, dtype=torch.float32)
        self._reals, self._integers = _zeros(2, dtype=torch.float32), _zeros(3)
        self._seen = _zeros(1, forward.vocabulary, dtype=torch.bool)
        # No token is -1, and an empty tensor has no memory.
        self._end_tokens = torch.tensor([*end_tokens, -1], device="webgpu")
        allowed = scoring.bits_for(config.suppress_tokens or [], forward.vocabulary, are_allowed=False)
        self._allowed = torch.tensor(allowed).int().to("webgpu") if config.suppress_tokens else None
        self._penalty = config.repetition_penalty or 1.0
        log_min_p = math.log(config.min_p) if config.min_p else -math.inf
        self._fixed = torch.tensor([self._penalty, -math.inf, log_min_p], dtype=torch.float32, device="webgpu")

    def variables(self) -> dict[str, Tensor]:
        passes = {"@tokens": self._tokens, "@length": self._length, "@chunk": self._chunk, "@ended": self._ended}
        sampler = {"@logits": self._logits, "@reals": self._reals, "@integers": self._integers, "@seen": self._seen}
        state = [*self.state.cache_tensors().values(), *self.state.recurrent_tensors().values()]
        return passes | sampler | {f"@state.{number}": tensor for number, tensor in enumerate(state)}

    def forward(self, width: int, reach: int) -> None:
        """Only a step of one token keeps its logits. The compiler drops the work for those of a chunk."""
        columns = torch.arange(width, dtype=torch.int32, device="webgpu")[None]
        own, zero = self._length.int() + columns, columns[:, :1]
        counts = zero + 1 if width == 1 else self._chunk[None, :1] + 1
        # The page submits steps before it has seen the end token.
        is_real = self._ended == 0 if width == 1 and self.state.recurrent else columns < counts
        slots = Slots(zero, own, zero, own + 1, zero[0] + self.state.capacity, reach, not self.is_paged)
        horizon = self._chunk[1:].maximum(self._length + 1)
        step = Step(self._tokens[:, :width], own.where(columns < counts, 0).long(), is_real, slots, horizon, counts)
        logits: Any = self._model.forward(step, self.state.parts(0, 1), Extras(self._chunk[:1])).logits
        if width == 1:
            self._logits.copy_(logits[0])
            self._length += 1

    def choose(self, ranked: int | None) -> None:
        """Greedily, or else by a draw whose filters see the `ranked` best scores."""
        (temperature, top_p), (penalty, no_min_p, log_min_p) = self._reals, self._fixed
        (seed, counter, top_k), scores, token = self._integers, self._logits, self._tokens[:, :1]
        if self._penalty != 1:
            scores = scoring.penalized(scores, self._seen, penalty)
        if self._allowed is not None:
            scores = scoring.masked(scores, self._allowed)
        counter = counter + self._length * scores.shape[1]
        draw = scoring.Draw(temperature, no_min_p, top_k.view(1, 1), top_p, log_min_p, seed, counter)
        token.copy_(scoring.choose(scores, ranked or 0, None if ranked is None else draw)[0])
        if self._penalty != 1:
            self._seen.scatter_(1, token.clamp(min=0), True)
        if self.state.recurrent:
            self._ended += (token == self._end_tokens).any(1, keepdim=True)

    def save(self) -> None:
        self.state.copy_rows(_zeros(1), _zeros(1) + 1)

    def restore(self) -> None:
        self.state.copy_rows(_zeros(1) + 1, _zeros(1))

    def clear(self) -> None:
        self.state.clear(rows=1)


def _add_passes(graphs: Graphs, generation: _Generation, max_length: int) -> list[dict[str, Any]]:
    capacity, passes = generation.state.capacity, []
    sizes = [(width, capacity) for width in reversed(core.FEW_CHUNK_WIDTHS) if width < max_length]
    if generation.is_paged and capacity > _FEW_KEYS:
        sizes.append((1, _FEW_KEYS))
    for width, reach in [*sizes, (1, capacity)]:
        options = native.DECODE if width == 1 else native.PREFILL
        plan = graphs.add(f"read-{width}-within-{reach}", functools.partial(generation.forward, width, reach), options)
        passes.append({"plan": plan, "width": width, "reach": reach})
    return passes


def _sampling(config: Any) -> dict[str, Any]:
    own = sampling_of(config)
    return {"draws": bool(own.do_sample), "temperature": own.temperature, "topK": own.top_k, "topP": own.top_p}


def trace(model: Any, tokenizer: Any, max_length: int) -> tuple[Graphs, dict[str, Any]]:
    """Also returns the manifest's `text`, without its tokenizer."""
    try:
        inner, forward = _on_fast_path(model)
    except NeedsSlowLoopError as error:
        raise refusal(model, error, lambda: _on_fast_path(model)) from error
    max_length, vocabulary = min(max_length, forward.context or max_length), forward.vocabulary
    end_tokens = end_tokens_of(inner, tokenizer)
    generation = _Generation(forward, inner, end_tokens, max_length)
    graphs = Graphs(inner, generation.variables())

    def add_draw(ranked: int) -> dict[str, Any]:
        return {"plan": graphs.add(f"draw-{ranked}", functools.partial(generation.choose, ranked)), "ranked": ranked}

    snapshots = {"save": generation.save, "restore": generation.restore, "clear": generation.clear}
    rope_change = {"after": forward.rope_changes_at, "rereads": forward.restarts_after is not None}
    return graphs, {
        "maxLength": max_length,
        "vocabulary": vocabulary,
        "endTokens": end_tokens,
        "sampling": _sampling(inner.generation_config),
        "readers": _add_passes(graphs, generation, max_length),
        "greedy": graphs.add("greedy", functools.partial(generation.choose, None)),
        "draws": [
            add_draw(ranked) for ranked in [*(each for each in core.RANKED_SCORES if each < vocabulary), vocabulary]
        ],
        "snapshots": {name: graphs.add(name, body) for name, body in snapshots.items()}
        if generation.state.recurrent
        else None,
        "ropeChange": rope_change if forward.rope_changes_at else None,
    }
