"""`torchwick chat`."""

import argparse
import contextlib
import sys
from typing import Any

import torch
import transformers

from torchwick._cli.replies import Messages, Replier, as_typed
from torchwick._hf.cache import is_known_cache as is_plain_cache

_HELP = "End a line with \\ to continue it. Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves."
# llama.cpp's, which a file without its own was made for. Greedy chat soon repeats itself.
_GGUF_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class Conversation:
    def __init__(self, replier: Replier) -> None:
        self.messages: Messages = []
        self._replier = replier
        # A PeftModel puts a learned prompt into the cache, ahead of the tokens.
        is_bare = isinstance(replier.model, transformers.PreTrainedModel)
        self._keeps_cache = is_bare and is_plain_cache(transformers.DynamicCache(config=replier.model.config))
        self._cache: Any = None
        self._cached: list[int] = []

    def _take_cache(self, prompt: list[int]) -> Any:
        """A template may rewrite earlier turns, so only the part that the prompt starts with is kept."""
        cache, self._cache = self._cache, None
        if cache is None:
            # Without a config, no layer forgets its early tokens, so any can be cut back.
            return transformers.DynamicCache() if self._keeps_cache else None
        pairs = list(zip(self._cached, prompt[:-1], strict=False))
        shared = next((count for count, (old, new) in enumerate(pairs) if old != new), len(pairs))
        cache.crop(shared - len(self._cached))
        return cache

    def answer(self, text: str) -> None:
        """An error leaves the conversation as it was."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._replier.encode(messages)
        self._replier.budget(prompt)  # Refuses a long prompt while the cache is still whole.
        printer = self._replier.printer()
        cache = self._take_cache(prompt)
        try:
            self._cached = self._replier.reply(prompt, printer, cache)[:-1]
            self._cache, status = cache, printer.speed()
        except KeyboardInterrupt:
            status = "[stopped]"
        print(flush=True)
        print(status, file=sys.stderr)
        if printer.text:
            self.messages = [*messages, {"role": "assistant", "content": printer.text}]


def _read_message() -> str:
    lines = [as_typed(input("\n> "))]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], as_typed(input(". "))
    return "\n".join(lines).strip()


def chat(options: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing, which Windows has without it.

    replier = Replier(options, _GGUF_SAMPLING)
    if not replier.tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template; `torchwick generate` can continue a text with it")
    conversation = Conversation(replier)
    print(f"{options.model} on {torch.get_device_module('webgpu').get_device_name()}\n{_HELP}", file=sys.stderr)
    while True:
        try:
            text = _read_message()
            if text == "/exit":
                return
            if text == "/clear":
                conversation = Conversation(replier)
            elif text:
                conversation.answer(text)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except (ValueError, torch.OutOfMemoryError) as error:
            print(f"torchwick: {error}. The conversation is as it was; /clear empties it.", file=sys.stderr)
