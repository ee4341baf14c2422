"""A transformers model as a session sees it: its own `forward`, with our attention and our state."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from torchwick._decoding.cross_cache import CrossCache
from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.model import Extras, Outputs
from torchwick._decoding.plans import Guard
from torchwick._decoding.state import Name, Shape
from torchwick._decoding.step import Step, recorded_step
from torchwick._extension import core, native
from torchwick._hf import cache_dtype, long_rope, pictures
from torchwick._hf.recordings import recordings_of, traced_safely
from torchwick._hf.stepping.attention import running_as_step
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._hf.stepping.known_code import is_known
from torchwick._hf.stepping.placeholders import PaddingMask
from torchwick._hf.stepping.step_cache import StepCache
from torchwick._hf.traits import context_length, prepares_its_own_inputs
from torchwick._weights import heads, spreading

# Long enough for any model that treats long texts differently.
_LONG_TEXT = 2**17
_CHUNK: int = core.NARROWEST_CHUNK


@dataclass
class Facts:
    """What is learned of a model once, and kept with its recordings."""

    long_frequencies: list[Tensor]
    shapes: Mapping[Name, Shape]
    layer_devices: Mapping[int, torch.device]
    # The config's, until the logits have shown it.
    vocabulary: int
    # Known code needs no padding mask. Any other gets a placeholder, so that it cannot do without one unnoticed.
    gets_padding_mask: bool
    caches_its_keys: bool = True
    goes_by_one_length: bool = False
    # What the cache gives as its length, for a model that needs a number on the host and makes no use of it.
    claimed_length: int | None = None
    # For an encoder-decoder model: whether its decoder goes by the mask of the encoder's input.
    hides_source_padding: bool = False


@contextlib.contextmanager
def noting_features(model: Any, step: Step, noted: list[Tensor]) -> Iterator[None]:
    """What an MTP head reads: the last hidden states, or all residual streams before they are mixed."""
    mixer = heads.mixer_of(model)

    def note(_module: Any, inputs: Any, outputs: Any) -> None:
        # Another thread may be running the model too.
        if recorded_step() is step:
            noted.append(outputs[0] if mixer is None else inputs[0])

    with (model.get_decoder() if mixer is None else mixer).register_forward_hook(note):
        yield


def check_takes(forward: Callable[..., Any], arguments: dict[str, Any]) -> None:
    try:
        inspect.signature(forward).bind(**arguments)
    except TypeError as mismatch:
        raise native.NotRecordableError(f"its forward pass does not take a step's arguments: {mismatch}") from None


class Forward:
    """Raises NeedsSlowLoopError for a model that cannot be recorded."""

    cross_caches: Mapping[int, CrossCache] = {}
    _follows_indexer = True

    def __init__(self, model: Any, offsets: Tensor) -> None:
        self._model, self._recordings = model, recordings_of(model)
        self.device: torch.device = model.device
        if self._recordings.facts is None:
            self._recordings.facts = self._recordings.unless_refused(offsets.shape, lambda: self._learn(offsets))
        self._facts: Facts = self._recordings.facts
        self.vocabulary = self._facts.vocabulary
        self.keeps_plans: bool = self._recordings.guard.is_complete
        self.has_unknown_code: bool = self._recordings.guard.has_unknown_code
        self.caches_its_keys = self._facts.caches_its_keys
        self.shapes, self.layer_devices = self._facts.shapes, self._facts.layer_devices
        # What a new module starts with.
        self.saved_module = b""
        self.draft_costs = self._recordings.draft_costs
        self.context = context_length(model)
        self.rope_changes_at = long_rope.changes_at(model, bool(self._facts.long_frequencies))
        self.restarts_after = long_rope.restarts_after(model, bool(self._facts.long_frequencies))
        self.needs_lockstep = self.has_unknown_code or self._facts.goes_by_one_length or bool(self.rope_changes_at)

    def _learn(self, offsets: Tensor) -> Facts:
        if not self._model._supports_default_dynamic_cache():
            raise native.NotRecordableError("it has a kind of cache of its own")
        if any("dynamic" in str(getattr(each, "rope_type", "")) for each in self._model.modules()):
            raise native.NotRecordableError("its dynamic RoPE changes with the length of the text")
        models = [each for each in self._model.modules() if isinstance(each, transformers.PreTrainedModel)]
        self._facts = Facts(
            long_frequencies=long_rope.long_frequencies(self._model),
            shapes={},
            layer_devices={},
            vocabulary=self._model.config.get_text_config().vocab_size,
            gets_padding_mask=not all(is_known(each.forward) for each in models),
        )
        self._learn_state(offsets)
        self._check_preparation(offsets)
        if cache_dtype.quantizes_cache(self._model):
            self._quantize_keys()
        return self._facts

    def _learn_state(self, offsets: Tensor) -> None:
        """From a chunk that starts a text."""
        columns = torch.arange(_CHUNK, device="cpu")
        positions = columns.expand(*offsets.shape[:-1], -1).to(self.device)
        # Over equal tokens, attention would give the same whatever its scores.
        tokens = (columns % self._facts.vocabulary).expand(offsets.shape[-2], -1).to(self.device)

        def run() -> tuple[Any, StepCache]:
            step = Step.starting(tokens, positions)
            outputs, cache = self._run(step, None, Extras(step.counts[0].long() - 1))
            return outputs.logits, cache

        def learn() -> None:
            logits, cache = run()
            self._facts.shapes, self._facts.caches_its_keys = cache.shapes, cache.holds_what_is_attended
            self._facts.layer_devices, self._facts.vocabulary = cache.layer_devices, logits.shape[-1]
            self._facts.goes_by_one_length = cache.was_asked_its_length

        def logits_if(claimed_length: int) -> Any:
            self._facts.claimed_length = claimed_length
            return run()[0].cpu()

        try:
            traced_safely(self._model, lambda: native.dry_run(learn))
        except native.NotRecordableError:
            # Some of transformers' models take the length to the host, only to size a mask that hides nothing.
            self._facts.claimed_length = 0
            traced_safely(self._model, lambda: native.dry_run(learn))
            longest = min(getattr(self._model.config.get_text_config(), "max_position_embeddings", 0), _LONG_TEXT)
            with torch.no_grad():
                if longest <= 2 * _CHUNK or not logits_if(longest - 2 * _CHUNK).equal(logits_if(0)):
                    raise native.NotRecordableError("it needs its cache's length on the host") from None

    def _quantize_keys(self) -> None:
        shapes = self._facts.shapes.items()
        self._facts.shapes = {name: each.quantized() if isinstance(each, KVShape) else each for name, each in shapes}

    def _check_preparation(self, offsets: Tensor) -> None:
        """A step gives the model its tokens and positions as they are, so the model's own preparation must too."""
        model = self._model
        if not prepares_its_own_inputs(model):
            return
        given = {
            "input_ids": torch.ones(offsets.shape[-2], 1, device="cpu"),
            "position_ids": torch.full_like(offsets, 5),
        }
        given = {name: tensor.long().to(self.device) for name, tensor in given.items()}
        cache = {CACHE_ARGUMENT: transformers.DynamicCache(config=model.config)}
        prepared = model.prepare_inputs_for_generation(**given, **cache, use_cache=True)
        if not all(prepared.get(name) is not None and prepared[name].equal(tensor) for name, tensor in given.items()):
            raise native.NotRecordableError("it changes its tokens or their positions before each step")

    def _inputs(self, step: Step, extras: Extras) -> dict[str, Tensor]:
        return {"input_ids": step.tokens}

    def _run(self, step: Step, parts: Mapping[Name, Any] | None, extras: Extras) -> tuple[Outputs, StepCache]:
        model, hidden = self._model, list[Tensor]()
        cache = StepCache(model.config, step, parts, self._facts.claimed_length, follows_indexer=self._follows_indexer)
        keeps_all = extras.logits_at is None or step.tokens.shape[1] == 1
        with (
            running_as_step(step, cache),
            long_rope.chosen_on_device(model, self._facts.long_frequencies, step),
            noting_features(model, step, hidden) if extras.leaves_features else contextlib.nullcontext(),
            pictures.given_to_decoder(model, step, extras.embedded) if extras.embedded else contextlib.nullcontext(),
            spreading.copying_each_tensor_once(),
        ):
            arguments: dict[str, Any] = {
                **self._inputs(step, extras),
                **({"attention_mask": PaddingMask.make()} if self._facts.gets_padding_mask else {}),
                "position_ids": step.positions,
                "use_cache": True,
                "return_dict": True,
                "logits_to_keep": step.tokens.shape[1] if keeps_all else extras.logits_at,
                CACHE_ARGUMENT: cache,
            }
            check_takes(model.forward, arguments)
            logits = model(**arguments).logits
        cache.check_complete()
        if logits.shape[1] != (step.tokens.shape[1] if keeps_all else 1):
            raise native.NotRecordableError("its forward pass takes no `logits_to_keep`")
        return Outputs(logits, features=hidden[-1] if hidden else None), cache

    def forward(self, step: Step, parts: Mapping[Name, Any], extras: Extras) -> Outputs:
        return self._run(step, parts, extras)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        raise TypeError("its forward pass gives the logits")

    def module_for(self, layout: Hashable) -> tuple[Any, Guard]:
        return self._recordings.module_for(self._model, layout, self.saved_module)
