"""An encoder-decoder model, as a causal one that has cross-attention among its state.

`generate()` has run the encoder. The model then reads the decoder's few prompt tokens in its own way, which also makes
the keys of the source. Only decoding is traced.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from torchwick._decoding.cross_cache import CrossCache
from torchwick._decoding.model import Extras, Outputs
from torchwick._decoding.state import Name
from torchwick._decoding.step import Step
from torchwick._extension import native
from torchwick._hf import cache
from torchwick._hf.forward import Facts, Forward, check_takes
from torchwick._hf.recordings import traced_safely
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.attention import running_as_step
from torchwick._hf.stepping.cross_attention import DecoderStepCache
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._hf.stepping.placeholders import EncoderStates, PaddingMask
from torchwick._hf.traits import prepares_its_own_inputs

_FOR_THE_ENCODER = ("encoder_outputs", "attention_mask", "inputs_embeds")


def _halves(both: Any) -> tuple[Any, Any]:
    return both.self_attention_cache, both.cross_attention_cache


class Source:
    """Takes the arguments of transformers' loop."""

    def __init__(self, model: Any, input_ids: Tensor, config: Any, arguments: dict[str, Any]) -> None:
        self.cache: Any = arguments.get(CACHE_ARGUMENT)
        is_plain = type(self.cache) is transformers.EncoderDecoderCache and not cache.was_passed_in(self.cache)
        if not is_plain or not all(map(cache.holds_only_keys, _halves(self.cache))):
            raise NeedsSlowLoopError("its cache was passed in or turned off, or is not a plain EncoderDecoderCache")
        self._model, self._input_ids, self._config, self._arguments = model, input_ids, config, arguments
        self.states: Tensor = arguments["encoder_outputs"][0]

    def _is_as_usual(self, prepared: dict[str, Any]) -> bool:
        usual = transformers.GenerationMixin.prepare_inputs_for_generation(
            self._model, self._input_ids, **self._arguments
        )
        added = {name for name, each in prepared.items() if each is not None} - usual.keys()
        return added <= {"decoder_position_ids"} and bool(prepared["decoder_input_ids"].equal(self._input_ids))

    def as_causal_arguments(self) -> dict[str, Any]:
        given = {name: each for name, each in self._arguments.items() if name not in _FOR_THE_ENCODER}
        mask = given.pop("decoder_attention_mask", None)
        prepared = self._model.prepare_inputs_for_generation(self._input_ids, **self._arguments)
        if prepares_its_own_inputs(self._model) and not self._is_as_usual(prepared):
            raise NeedsSlowLoopError("it changes its decoder's inputs before each step")
        positions = prepared.get("decoder_position_ids")
        given.pop("decoder_position_ids", None)
        return given | {
            "attention_mask": mask,
            "position_ids": torch.arange(self._input_ids.shape[1], device="cpu")[None]
            if positions is None
            else positions,
            CACHE_ARGUMENT: self.cache.self_attention_cache,
        }

    def prefill(self) -> None:
        """Into a copy of the cache, since transformers' loop may yet have to start afresh."""
        self.filled: Any = transformers.EncoderDecoderCache(*map(cache.copy_of, _halves(self.cache)))
        self.outputs = self._model._prefill(
            self._input_ids, self._config, self._arguments | {CACHE_ARGUMENT: self.filled}
        )

    def prefilled(self, own: Any) -> Any:
        """Stands in for a causal model's eager prefill into `own`."""
        own.layers = self.filled.self_attention_cache.layers
        return self.outputs

    def finished_cache(self) -> Any:
        return transformers.EncoderDecoderCache(self.cache.self_attention_cache, self.filled.cross_attention_cache)

    def bounds(self, hides_padding: bool) -> Tensor:
        """Those of a `CrossCache`, on the CPU."""
        (rows, length), mask = self.states.shape[:2], self._arguments.get("attention_mask")
        is_seen = (
            mask.cpu().bool() if hides_padding and mask is not None else torch.ones(rows, length, device="cpu") > 0
        )
        first = is_seen.int().argmax(-1, keepdim=True)
        end, slots = first + is_seen.sum(-1, keepdim=True), torch.arange(length, device="cpu")
        if is_seen.shape != (rows, length) or not (
            is_seen.equal((slots >= first) & (slots < end)) and (end > first).all()
        ):
            raise NeedsSlowLoopError("its source's mask hides more than padding")
        return torch.stack([first, end])[..., None].int()


class DecoderForward(Forward):
    def __init__(self, model: Any, offsets: Tensor, source: Source) -> None:
        source.prefill()
        self._source = source
        bounds = torch.empty(2, len(source.states), 1, 1, dtype=torch.int32, device=model.device)
        layers = source.filled.cross_attention_cache.layers
        filled = [each for each in layers if each.get_seq_length()]
        if not filled or any(each.keys.shape[2] != source.states.shape[1] for each in filled):
            raise NeedsSlowLoopError("it does not cache a key for each of its encoder's outputs")
        self.cross_caches = {
            number: CrossCache.of(each.keys, each.values, bounds) for number, each in enumerate(filled)
        }
        super().__init__(model, offsets)
        bounds.copy_(source.bounds(self._facts.hides_source_padding))

    def _learn(self, offsets: Tensor) -> Facts:
        if self._recordings.guard.has_unknown_code:
            raise native.NotRecordableError("it is an encoder-decoder model with code from outside transformers")
        tokens = torch.zeros(offsets.shape[-2:], dtype=torch.long, device=self.device)
        facts = Facts([], {}, {}, vocabulary=0, gets_padding_mask=True, goes_by_one_length=True)

        def learn() -> None:
            outputs, own = self._run(Step.starting(tokens, tokens), None, Extras())
            assert outputs.logits is not None
            facts.shapes, facts.layer_devices, facts.vocabulary = (
                own.shapes,
                own.layer_devices,
                outputs.logits.shape[-1],
            )
            facts.hides_source_padding = True in own.hides_padding

        traced_safely(self._model, lambda: native.dry_run(learn))
        return facts

    def _run(self, step: Step, parts: Mapping[Name, Any] | None, extras: Extras) -> tuple[Outputs, DecoderStepCache]:
        model, own = self._model, cache.copy_of(self._source.filled.self_attention_cache)
        cache.empty(own)
        step_cache = DecoderStepCache(
            model.config, step, parts, own.layers[: len(self.cross_caches)], self.cross_caches
        )
        states, slots = self._source.states, self.cross_caches[0].keys.shape[2]
        takes_positions = "decoder_position_ids" in inspect.signature(model.forward).parameters
        arguments = {
            "decoder_input_ids": step.tokens,
            **({"decoder_position_ids": step.positions} if takes_positions else {}),
            "encoder_outputs": BaseModelOutput(EncoderStates.like(states, slots)),
            "attention_mask": PaddingMask.make(),
            "decoder_attention_mask": PaddingMask.make(),
            "use_cache": True,
            "return_dict": True,
            CACHE_ARGUMENT: step_cache.with_cross_attention(),
        }
        check_takes(model.forward, arguments)
        with running_as_step(step, step_cache):
            logits = model(**arguments).logits
        step_cache.check_complete()
        return Outputs(logits), step_cache
