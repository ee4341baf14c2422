"""What `chat` and `generate` share: finding the quickest way to a model, and streaming its reply to stdout."""

import argparse
import dataclasses
import gc
import io
import os
import sys
from typing import Any

from _torchwick_startup.chat import cached, thoughts
from _torchwick_startup.chat.model import Model, Sampling, Turn
from _torchwick_startup.chat.pictures import Eyes, Picture, read_image
from _torchwick_startup.chat.printer import Printer
from _torchwick_startup.chat.prompts import Message, Prompt, Prompter
from _torchwick_startup.extension import core
from _torchwick_startup.garbage import without_collecting

_USUAL_CONTEXT = 4096


def _sampling(options: argparse.Namespace, defaults: dict[str, Any]) -> Sampling:
    chosen = {name: value for name in Sampling._fields[1:] if (value := getattr(options, name)) is not None}
    if chosen.keys() - {"repetition_penalty"}:
        chosen = {"temperature": defaults["temperature"] or 1, **chosen, "do_sample": options.temperature != 0}
    return Sampling(**defaults | chosen)


class Replier:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        # The count of drafts follows the clock, and can decide between two tokens that tie within rounding.
        self._drafts = "none" if options.draft is None and options.seed is not None else options.draft
        self._seed, self._drawn = int.from_bytes(os.urandom(7), "little") if options.seed is None else options.seed, 0
        # What may be refused is tried before the weights go up.
        images = [read_image(file) for file in options.image]
        self.model: Model = self._unloaded(vision=True).load() if images else self._without_tower()
        self.prompter = Prompter(self.model.tokenizer, options.system, options.think)
        self.pictures = [self.picture_of(image) for image in images]
        # A terminal that lacks a character should not end the reply.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def _unloaded(self, vision: bool) -> Any:
        with without_collecting():
            from torchwick._cli.loaded import LoadedModel

        return LoadedModel(self._options, self._drafts, vision)

    def _without_tower(self) -> Model:
        return cached.open_model(self._options, self._drafts) or self._unloaded(vision=False).load()

    def _load_again(self, vision: bool) -> None:
        """If that fails, the model is as it was."""
        unloaded = self._unloaded(vision)
        del self.model
        gc.collect()
        try:
            self.model = unloaded.load()
            return
        except (OSError, core.OutOfMemoryError, KeyboardInterrupt) as error:
            # The error's frames hold what was loaded so far.
            reason = str(error) or "stopped"
        del unloaded
        gc.collect()
        self.model = self._without_tower()
        raise ValueError(f"the {'vision tower' if vision else 'model'} was not loaded: {reason}")

    def _eyes(self) -> Eyes:
        """A tower takes memory, so it is loaded only when the first picture comes."""
        if self.model.eyes() is None:
            self._load_again(vision=True)
        self.prompter.eyes = eyes = self.model.eyes()
        assert eyes is not None
        return eyes

    def picture_of(self, image: Any) -> Picture:
        return self._eyes().picture_of(image)

    def thinking_problem(self, think: bool | None) -> str | None:
        """Why the model will not do as it is asked, if that is so."""
        if think is None:
            return None
        has_template, hello = self.model.tokenizer.chat_template, [Message("user", "Hello")]
        with_it, without = (self.prompter.text_of(hello, each) if has_template else "" for each in (True, False))
        if with_it != without or (think and thoughts.opens_a_thought(with_it)):
            return None
        return f"this model's chat template cannot turn thinking {'on' if think else 'off'}"

    def _max_length(self, prompt: Prompt) -> int:
        context, length, most = self.model.facts.context, len(prompt.tokens), self._options.max_new_tokens
        room = context - length if context else most or _USUAL_CONTEXT
        if room <= 0:
            raise ValueError(f"the prompt has {length} tokens, which leaves no room in a context of {context}")
        return length + int(min(room, most or room))

    def printer(self, prompt: Prompt, is_raw: bool = False) -> Printer:
        return Printer(self.model.tokenizer, prompt.tokens, self.model.facts.end_tokens, is_raw)

    def reply(self, prompt: Prompt, printer: Printer) -> None:
        sampling = _sampling(self._options, self.model.facts.sampling[self._options.command])
        max_length, text = self._max_length(prompt), list(prompt.tokens)

        def see(token: int) -> None:
            text.append(token)
            self._drawn += 1
            printer.put(token)

        def go_on() -> None:
            rest = dataclasses.replace(prompt, tokens=list(text))
            self.model.reply(Turn(rest, max_length, sampling, self._seed, self._drawn), see)

        try:
            with printer.progress:
                go_on()
            return printer.end()
        except core.UnsavedError:
            # Its frames hold the model.
            pass
        self._load_again(vision=False)
        go_on()
        printer.end()
