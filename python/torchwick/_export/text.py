"""Traces generation for one sequence: the plans that read tokens, those that choose one, and those of snapshots."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.reader import Reader
from torchwick._decoding.sampling import mask_of
from torchwick._end_tokens import end_tokens_of
from torchwick._export.graphs import Graphs, refusal, twin_of
from torchwick._extension import native
from torchwick._hf.forward import Forward
from torchwick._hf.generation import takes_fast_path
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._weights import writable
from torchwick._weights.adapter_layers import adapters_applied_by, is_adapter_layer
from torchwick._weights.placement import generating_model, optimize

# Few, since each width has shaders of its own, for which a visitor waits.
_CHUNK_WIDTHS = (8, 32, 128, 512)
# Up to here, attention needs one dispatch less.
_FEW_KEYS = 512
# Paged attention binds a layer's whole cache, and the specification promises no larger binding.
_LARGEST_BINDING = 128 * 2**20
# How many of the best scores a draw ranks. The fewer, the quicker.
_RANKED = (0, 64, 256)
_LONGEST = 2**20
# transformers' own, where a generation config has none.
_DEFAULT_TOP_K = 50


def check(model: Any, max_length: int) -> None:
    try:
        inner = generating_model(model, "export")
    except TypeError as error:
        raise TypeError(f"{error}; any other module needs `example_inputs`") from None
    if reason := writable.refusal_of(model):
        raise ValueError(f"cannot export {type(inner).__name__}: {reason}")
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
    tokens = torch.arange(_CHUNK_WIDTHS[0], device=model.device)[None] % model.config.get_text_config().vocab_size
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
    """Each public method is the body of a plan. docs/export-format.md says what the variables hold."""

    def __init__(self, forward: Forward, model: Any, end_tokens: list[int], max_length: int) -> None:
        config = model.generation_config
        self._reader = Reader(forward, _zeros(1, 1, device="cpu"), _zeros(1, 1, device="cpu"), may_forget=False)
        self._reader.reserve(max_length)
        self.state = self._reader.state
        fits = all(tensor.nbytes <= _LARGEST_BINDING for tensor in self.state.tensors)
        self.is_paged = fits and self._reader.planned_capacity is not None
        self._snapshot = [tensor.clone() for tensor in self.state.uncuttable]
        self._tokens, self._chunk, self._ended = _zeros(1, _CHUNK_WIDTHS[-1]), _zeros(2), _zeros(1, 1)
        self._reals, self._integers = _zeros(2, dtype=torch.float32), _zeros(3)
        self._seen = _zeros(1, forward.vocabulary, dtype=torch.bool)
        # No token is -1, and an empty tensor has no memory.
        self._end_tokens = torch.tensor([*end_tokens, -1], device="webgpu")
        suppressed = config.suppress_tokens
        self._suppressed = mask_of(suppressed, forward.vocabulary, "webgpu") if suppressed else None
        self._penalty = config.repetition_penalty or 1.0
        self._min_p = config.min_p
        self._fixed = torch.tensor([self._penalty, math.log(self._min_p or 1)], dtype=torch.float32, device="webgpu")

    def variables(self) -> dict[str, Tensor]:
        reading = {"@tokens": self._tokens, "@length": self._reader.length, "@chunk": self._chunk}
        choosing = {"@logits": self._reader.logits, "@reals": self._reals, "@integers": self._integers}
        state = {f"@state.{number}": tensor for number, tensor in enumerate(self.state.tensors + self._snapshot)}
        return reading | choosing | {"@ended": self._ended, "@seen": self._seen} | state

    def read(self, width: int, reach: int) -> None:
        """Only a step of one token keeps its logits. The compiler drops the work for those of a chunk."""
        reader, tokens, largest = self._reader, self._tokens[:, :width], reach if self.is_paged else None
        if width > 1:
            reader.forward(reader.step(tokens, last=self._chunk[:1], horizon=self._chunk[1:], largest_capacity=largest))
            return
        # The page submits steps before it has seen the end token.
        is_wanted = None if self.state.can_be_cut_back else self._ended == 0
        horizon = self._chunk[1:].maximum(reader.length + 1)
        step = reader.step(tokens, horizon=horizon, largest_capacity=largest, is_wanted=is_wanted)
        reader.logits.copy_(reader.forward(step))
        reader.length += 1

    def choose(self, ranked: int | None) -> None:
        """Greedily, or else by a draw whose filters see the `ranked` best scores."""
        (temperature, top_p), (penalty, log_min_p) = self._reals, self._fixed
        scores, token = self._reader.logits, self._tokens[:, :1]
        if self._penalty != 1:
            scores = torch.where(self._seen, scoring.penalized(scores, penalty), scores)
        if self._suppressed is not None:
            scores = scores.masked_fill(self._suppressed, -math.inf)
        if ranked is not None:
            top_k = self._integers[2].view(1, 1)
            scores = scoring.truncated(scores / temperature, ranked, top_k, top_p, log_min_p if self._min_p else None)
            scores = native.perturb(scores, self._integers, self._reader.length)
        token.copy_(scoring.best_of(scores))
        if self._penalty != 1:
            self._seen.scatter_(1, token.clamp(min=0), True)
        if not self.state.can_be_cut_back:
            self._ended += (token == self._end_tokens).any(1, keepdim=True)

    def save(self) -> None:
        for saved, tensor in zip(self._snapshot, self.state.uncuttable, strict=True):
            saved.copy_(tensor)

    def restore(self) -> None:
        for saved, tensor in zip(self._snapshot, self.state.uncuttable, strict=True):
            tensor.copy_(saved)


def _add_readers(graphs: Graphs, generation: _Generation, max_length: int) -> list[dict[str, Any]]:
    capacity, readers = generation.state.capacity, []
    sizes = [(width, capacity) for width in reversed(_CHUNK_WIDTHS) if width < max_length]
    if generation.is_paged and capacity > _FEW_KEYS:
        sizes.append((1, _FEW_KEYS))
    for width, reach in [*sizes, (1, capacity)]:
        options = native.DECODE if width == 1 else native.PREFILL
        plan = graphs.add(f"read-{width}-within-{reach}", functools.partial(generation.read, width, reach), options)
        readers.append({"plan": plan, "width": width, "reach": reach})
    return readers


def _sampling(config: Any) -> dict[str, Any]:
    return {
        "draws": bool(config.do_sample),
        "temperature": 1 if config.temperature is None else config.temperature,
        "topK": _DEFAULT_TOP_K if config.top_k is None else config.top_k,
        "topP": 1 if config.top_p is None else config.top_p,
    }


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

    snapshots = {"save": generation.save, "restore": generation.restore, "clear": generation.state.clear}
    rope_change = {"after": forward.rope_changes_at, "rereads": forward.rereads_after is not None}
    return graphs, {
        "maxLength": max_length,
        "vocabulary": vocabulary,
        "endTokens": end_tokens,
        "sampling": _sampling(inner.generation_config),
        "readers": _add_readers(graphs, generation, max_length),
        "greedy": graphs.add("greedy", functools.partial(generation.choose, None)),
        "draws": [add_draw(ranked) for ranked in [*(each for each in _RANKED if each < vocabulary), vocabulary]],
        "snapshots": None
        if generation.state.can_be_cut_back
        else {name: graphs.add(name, body) for name, body in snapshots.items()},
        "ropeChange": rope_change if forward.rope_changes_at else None,
    }
