"""What `chat` and `generate` share: loading a model, and streaming its reply to stdout."""

import argparse
import time
from typing import Any

import jinja2
import torch
from tokenizers.decoders import DecodeStream

from torchwick._hf.generation import context_length
from torchwick._hf.loading import Checkpoint

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_USUAL_CONTEXT = 4096

Messages = list[dict[str, str]]


class Printer:
    """A streamer that prints each character as soon as it is whole."""

    def __init__(self, tokenizer: Any, context: list[int] | None = None) -> None:
        self.text = ""
        self._tokenizer = tokenizer.backend_tokenizer
        self._stream = DecodeStream(ids=context, skip_special_tokens=True)
        self._times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        is_prompt = len(self._times) == 1
        if not is_prompt and (piece := self._stream.step(self._tokenizer, int(tokens))):
            self.text += piece
            print(piece, end="", flush=True)

    def end(self) -> None:
        pass

    def speed(self) -> str:
        start, first, *rest = self._times
        rate = f", {len(rest) / (rest[-1] - first):.1f} tok/s" if rest else ""
        return f"[{1 + len(rest)} tokens{rate}, the first after {first - start:.2f} s]"


class Replier:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        checkpoint = Checkpoint(options.model)
        # A GGUF file with an unknown tokenizer is refused before its weights go up.
        tokenizer = checkpoint.tokenizer() if checkpoint.is_gguf else None
        self.model = checkpoint.model(options.dtype and getattr(torch, options.dtype), options.quantize)
        self.tokenizer: Any = checkpoint.tokenizer() if tokenizer is None else tokenizer
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise OSError(f"{options.model} has no tokenizer")
        if options.seed is not None:
            torch.manual_seed(options.seed)

    def encode(self, messages: Messages) -> list[int]:
        system = [] if self._options.system is None else [{"role": "system", "content": self._options.system}]
        thinking = {} if self._options.think is None else {"enable_thinking": self._options.think}
        try:
            text = self.tokenizer.apply_chat_template(
                system + messages, add_generation_prompt=True, tokenize=False, **thinking
            )
        except jinja2.TemplateError as error:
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
        sequences = self.model.generate(
            tokens,
            attention_mask=torch.ones(tokens.shape, dtype=torch.long).to(tokens.device),
            max_new_tokens=self.budget(prompt),
            max_length=None,
            pad_token_id=self.tokenizer.pad_token_id or 0,
            streamer=printer,
            **({} if cache is None else {"past_key_values": cache, "cache_implementation": None}),
            **self._sampling(),
        )
        return list(sequences[0].tolist())
