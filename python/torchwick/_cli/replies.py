"""What `chat` and `generate` share: loading a model, and streaming its reply to stdout."""

import argparse
import io
import sys
from typing import Any

import torch

from torchwick._cli.printer import Printer
from torchwick._end_tokens import find_end_tokens
from torchwick._hf.cache import CACHE_ARGUMENT
from torchwick._hf.generation import context_length
from torchwick._weights import gguf
from torchwick._weights.checkpoint import Checkpoint

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_USUAL_CONTEXT = 4096

Messages = list[dict[str, str]]


def as_typed(text: str) -> str:
    """Without what Windows adds to a file that is piped in."""
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").removesuffix("\r")


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Fine-tunes often leave the end of a turn out of their generation config."""
    named = [model.generation_config.eos_token_id, tokenizer.eos_token_id]
    numbers = [number for each in named if each is not None for number in ([each] if isinstance(each, int) else each)]
    return list(dict.fromkeys(numbers + find_end_tokens(tokenizer.get_added_vocab())))


class Replier:
    """`gguf_sampling` is for the settings that a GGUF file lacks."""

    def __init__(self, options: argparse.Namespace, gguf_sampling: dict[str, Any]) -> None:
        self._options = options
        checkpoint = Checkpoint(options.model)
        # A GGUF file with an unknown tokenizer is refused before its weights go up.
        tokenizer = checkpoint.tokenizer() if checkpoint.gguf_file else None
        self.model = checkpoint.model(options.dtype and getattr(torch, options.dtype), options.quantize)
        self.tokenizer: Any = checkpoint.tokenizer() if tokenizer is None else tokenizer
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise OSError(f"{options.model} has no tokenizer")
        self._ends = _end_tokens(self.model, self.tokenizer)
        if checkpoint.gguf_file:
            self.model.generation_config.update(**gguf.sampling_settings(checkpoint.gguf_file, gguf_sampling))
        if options.seed is not None:
            torch.manual_seed(options.seed)
        # A terminal that lacks a character should not end the reply.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def printer(self, context: list[int] | None = None) -> Printer:
        return Printer(self.tokenizer, context, self._ends)

    def _render(self, messages: Messages, **options: Any) -> str:
        return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options))

    def encode(self, messages: Messages) -> list[int]:
        system = [] if self._options.system is None else [{"role": "system", "content": self._options.system}]
        thinking = {} if self._options.think is None else {"enable_thinking": self._options.think}
        try:
            try:
                text = self._render(system + messages, **thinking)
            except TypeError:
                # Some templates loop over the tools without a test, and others take an empty list for tools.
                text = self._render(system + messages, tools=[], **thinking)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses this conversation: {error}") from None
        return self.encode_text(text, add_special_tokens=False)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Input that was not UTF-8 gets a ValueError here, and would get a TypeError from the tokenizer.
        return list(self.tokenizer.encode(text.encode().decode(), add_special_tokens=add_special_tokens, verbose=False))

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

    def reply(self, prompt: list[int], printer: Printer, cache: Any = None) -> list[int]:
        """Returns the prompt and the reply."""
        tokens = torch.tensor([prompt], device=self.model.device)
        with printer.progress:
            sequences = self.model.generate(
                inputs=tokens,
                attention_mask=torch.ones(tokens.shape, dtype=torch.long).to(tokens.device),
                max_new_tokens=self.budget(prompt),
                max_length=None,
                eos_token_id=self._ends or None,
                pad_token_id=self.tokenizer.pad_token_id or 0,
                streamer=printer,
                **({} if cache is None else {CACHE_ARGUMENT: cache, "cache_implementation": None}),
                **self._sampling(),
            )
        return list(sequences[0].tolist())
