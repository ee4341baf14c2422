"""What `chat` and `generate` share: loading a model, and streaming its reply to stdout."""

import argparse
import contextlib
import gc
import io
import sys
from typing import Any

import torch
import transformers

from torchwick._cli import drafts
from torchwick._cli.pictures import Eyes, Picture, read_image
from torchwick._cli.printer import Printer
from torchwick._cli.progress import ShaderProgress
from torchwick._cli.prompts import Prompt, Prompter
from torchwick._end_tokens import end_tokens_of
from torchwick._hf.cache import length_of
from torchwick._hf.generation import quantize_cache
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._hf.traits import context_length
from torchwick._weights import fitting, gguf
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.structure import has_tower

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_USUAL_CONTEXT = 4096


def as_typed(text: str) -> str:
    """Without what Windows adds to a file that is piped in."""
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").removesuffix("\r")


class Replier:
    """`gguf_sampling` is for the settings that a GGUF file lacks."""

    def __init__(self, options: argparse.Namespace, gguf_sampling: dict[str, Any]) -> None:
        self._options = options
        checkpoint = self._checkpoint = Checkpoint(options.model)
        # What may be refused is tried before the weights go up.
        images = [read_image(file) for file in options.image]
        processor = checkpoint.processor() if images else None
        tokenizer = checkpoint.tokenizer() if checkpoint.gguf_file else None
        self._load(vision=bool(images))
        self.tokenizer: Any = checkpoint.tokenizer() if tokenizer is None else tokenizer
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise OSError(f"{options.model} has no tokenizer")
        if has_tower(self.model) and not self.tokenizer.chat_template:
            # Older checkpoints keep it with their processor alone.
            with contextlib.suppress(OSError):
                self.tokenizer.chat_template = checkpoint.processor().chat_template
        self._ends = end_tokens_of(self.model, self.tokenizer)
        if checkpoint.gguf_file:
            self.model.generation_config.update(**gguf.sampling_settings(checkpoint.gguf_file, gguf_sampling))
        self.prompter = Prompter(self.tokenizer, options)
        self.pictures = [self._eyes(processor).picture_of(image) for image in images]
        # The count of drafts follows the clock, and can decide between two tokens that tie within rounding.
        choice = "none" if options.draft is None and options.seed is not None else options.draft
        self._drafts = drafts.switches(choice, self.model, checkpoint)
        if options.seed is not None:
            torch.manual_seed(options.seed)
        # A terminal that lacks a character should not end the reply.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def printer(self, context: list[int] | None = None) -> Printer:
        return Printer(self.tokenizer, context, self._ends)

    def _load(self, vision: bool) -> None:
        dtype = self._options.dtype and getattr(torch, self._options.dtype)
        budget = fitting.budget_for(self._options.max_memory)
        self.model: Any = self._checkpoint.model(dtype, self._options.quantize, vision, budget)
        if self._options.cache_dtype:
            quantize_cache(self.model)

    def _eyes(self, processor: Any = None) -> Eyes:
        """A tower takes memory, so it is loaded only when the first picture comes."""
        if self.prompter.eyes is None:
            processor = processor or self._checkpoint.processor()
            if not has_tower(self.model):
                self._load_again_with_tower()
            self.prompter.eyes = Eyes(processor, self.model.config.image_token_id)
        return self.prompter.eyes

    def _load_again_with_tower(self) -> None:
        self.model = None
        gc.collect()
        try:
            return self._load(vision=True)
        except (OSError, torch.OutOfMemoryError, KeyboardInterrupt) as error:
            # The error's frames hold what was loaded so far.
            reason = str(error) or "stopped"
        gc.collect()
        self._load(vision=False)
        raise ValueError(f"the vision tower was not loaded: {reason}")

    def look_at(self, file: str) -> Picture:
        image = read_image(file)
        return self._eyes().picture_of(image)

    def _sampling(self) -> dict[str, Any]:
        chosen = {name: value for name in _SAMPLING if (value := getattr(self._options, name)) is not None}
        if chosen:
            chosen = {"do_sample": False} if self._options.temperature == 0 else {"do_sample": True, **chosen}
        if self._options.repetition_penalty is not None:
            chosen["repetition_penalty"] = self._options.repetition_penalty
        return chosen

    def budget(self, prompt: list[int]) -> int:
        """The most tokens that a reply may have."""
        context = context_length(self.model)
        room = context - len(prompt) if context else self._options.max_new_tokens or _USUAL_CONTEXT
        if room <= 0:
            raise ValueError(f"the prompt has {len(prompt)} tokens, which leaves no room in a context of {context}")
        return int(min(room, self._options.max_new_tokens or room))

    def _inputs(self, prompt: Prompt, known: int, end: int) -> dict[str, Any]:
        """For the tokens before `end`, with the pictures that lie after the `known` ones."""
        whole = {"attention_mask": torch.ones(1, len(prompt.tokens), dtype=torch.long), **prompt.processed}
        tokens = whole.pop("input_ids", torch.tensor([prompt.tokens]))
        inputs = {"inputs": tokens[:, :end], "attention_mask": whole["attention_mask"][:, :end]}
        if has_tower(self.model) and known:
            # Given a cache, a model would count on from its last call, whatever pictures have come or gone since.
            inputs["position_ids"] = self.model._prepare_position_ids_for_generation(tokens, whole)[..., :end]
        if self.prompter.eyes and (unread := prompt.pictures_in(known, end)):
            pixels = self.prompter.eyes.process_alone([picture.image for picture in unread])
            for name in pixels.keys() - {"input_ids", "attention_mask"}:
                inputs[name] = whole[name][:, :end] if name.endswith("token_type_ids") else pixels[name]
        return dict(transformers.BatchFeature(inputs).to(device=self.model.device, dtype=self.model.dtype))

    def _generate(self, prompt: Prompt, end: int, cache: Any, **options: Any) -> Any:
        return self.model.generate(
            **self._inputs(prompt, 0 if cache is None else length_of(cache), end),
            max_length=None,
            eos_token_id=self._ends or None,
            pad_token_id=self.tokenizer.pad_token_id or 0,
            **({} if cache is None else {CACHE_ARGUMENT: cache, "cache_implementation": None}),
            **self._sampling(),
            **self._drafts,
            **options,
        )

    def read(self, prompt: Prompt, end: int, cache: Any) -> None:
        """Puts the tokens before `end` in the cache."""
        with ShaderProgress():
            self._generate(prompt, end, cache, max_new_tokens=1)

    def reply(self, prompt: Prompt, printer: Printer, cache: Any = None) -> list[int]:
        """Returns the prompt and the reply."""
        with printer.progress:
            options = {"max_new_tokens": self.budget(prompt.tokens), "streamer": printer}
            return list(self._generate(prompt, len(prompt.tokens), cache, **options)[0].tolist())
