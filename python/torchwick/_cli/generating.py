"""A chat's turns through the model's own `generate()`: for pictures, and for models that need transformers' code."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from _torchwick_startup.chat.model import Turn
from _torchwick_startup.chat.pictures import Eyes
from _torchwick_startup.chat.prompts import Prompt, shared_length
from transformers.cache_utils import DynamicLayer

from torchwick._cli.drafts import NO_DRAFTS
from torchwick._hf.cache import length_of
from torchwick._hf.generation import can_keep_cache
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._weights.structure import has_tower


class _Streamer:
    def __init__(self, see: Callable[[int], None]) -> None:
        self._see, self._has_prompt = see, False

    def put(self, tokens: torch.Tensor) -> None:
        for token in tokens.flatten().tolist() if self._has_prompt else ():
            self._see(token)
        self._has_prompt = True

    def end(self) -> None:
        """Its caller knows."""


class Generating:
    """Its cache lasts while it can be cut back to what the next prompt shares with it."""

    def __init__(self, model: Any, tokenizer: Any, end_tokens: list[int], switches: dict[str, Any]) -> None:
        self.eyes: Eyes | None = None
        self._model, self._switches = model, switches
        self._options = {
            "max_length": None,
            "eos_token_id": end_tokens or None,
            "pad_token_id": tokenizer.pad_token_id or 0,
        }
        self.forget()

    def forget(self) -> None:
        self._cache: Any = None
        self._tokens: list[int] = []

    def go_back(self, prompt: Prompt, most: int) -> None:
        length = prompt.before_any_picture_at(min(shared_length(self._tokens, prompt.tokens[:-1]), most))
        if 0 < length < len(self._tokens) and all(type(layer) is DynamicLayer for layer in self._cache.layers):
            for layer in self._cache.layers:
                layer.crop(length - len(self._tokens))
            self._tokens = self._tokens[:length]
        elif length < len(self._tokens):
            self.forget()
        # A PeftModel puts a learned prompt into the cache, ahead of the tokens.
        if (
            self._cache is None
            and isinstance(self._model, transformers.PreTrainedModel)
            and can_keep_cache(self._model)
        ):
            self._cache = transformers.DynamicCache(config=self._model.config)

    def _inputs(self, prompt: Prompt, known: int, end: int) -> dict[str, Any]:
        """For the tokens before `end`, with the pictures that lie after the `known` ones."""
        whole = {"attention_mask": torch.ones(1, len(prompt.tokens), dtype=torch.long), **prompt.processed}
        tokens = whole.pop("input_ids", torch.tensor([prompt.tokens]))
        inputs = {"inputs": tokens[:, :end], "attention_mask": whole["attention_mask"][:, :end]}
        if has_tower(self._model) and known:
            # Given a cache, a model would count on from its last call, whatever pictures have come or gone since.
            inputs["position_ids"] = self._model._prepare_position_ids_for_generation(tokens, whole)[..., :end]
        if self.eyes and (unread := prompt.pictures_in(known, end)):
            pixels = self.eyes.process_alone([picture.image for picture in unread])
            for name in pixels.keys() - {"input_ids", "attention_mask"}:
                inputs[name] = whole[name][:, :end] if name.endswith("token_type_ids") else pixels[name]
        return dict(transformers.BatchFeature(inputs).to(device=self._model.device, dtype=self._model.dtype))

    def _generate(self, prompt: Prompt, end: int, cache: Any, **options: Any) -> Any:
        inputs = self._inputs(prompt, 0 if cache is None else length_of(cache), end)
        with_cache = {} if cache is None else {CACHE_ARGUMENT: cache, "cache_implementation": None}
        return self._model.generate(**inputs, **with_cache, **self._options, **options)

    def prefill(self, prompt: Prompt, end: int, cache: Any) -> None:
        """Puts the tokens before `end` in this cache."""
        self._generate(prompt, end, cache, max_new_tokens=1, do_sample=False, **NO_DRAFTS)

    def reply(self, turn: Turn, see: Callable[[int], None]) -> None:
        sampling, length = turn.sampling._asdict(), len(turn.prompt.tokens)
        if not turn.sampling.do_sample:
            sampling = {name: sampling[name] for name in ("do_sample", "repetition_penalty")}
        if turn.drawn == 0:
            torch.manual_seed(turn.seed)
        options = sampling | self._switches | {"max_new_tokens": turn.max_length - length, "streamer": _Streamer(see)}
        try:
            text = self._generate(turn.prompt, length, self._cache, **options)[0].tolist()
            self._tokens = [] if self._cache is None else text[:-1]
        finally:
            # An interrupt may come after generate() has added to the cache, and before its tokens are noted.
            if self._cache is not None and length_of(self._cache) != len(self._tokens):
                self.forget()
