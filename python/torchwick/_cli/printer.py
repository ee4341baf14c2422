"""Streams a reply to stdout."""

import time
from collections.abc import Collection
from typing import Any

import torch

from torchwick._cli.drafts import Tally
from torchwick._cli.progress import ShaderProgress

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Enough to hold one character's bytes, and to show whether the next token starts a word.
_CONTEXT_TOKENS = 6


class Printer:
    """A streamer that prints each character as soon as it is whole."""

    def __init__(self, tokenizer: Any, context: list[int] | None = None, ends: Collection[int] = ()) -> None:
        self.text = ""
        self.progress = ShaderProgress()
        self._tokenizer = tokenizer
        self._ends = ends
        self._printed = (context or [])[-_CONTEXT_TOKENS:]
        self._waiting: list[int] = []
        self._start = time.perf_counter()
        self._times: list[float] = []
        self._drafts = Tally()

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        is_prompt = len(self._times) == 1
        if is_prompt:
            return
        self.progress.stop()
        if int(tokens) not in self._ends:
            self._waiting.append(int(tokens))
            piece = self._waiting_text()
            if piece and not piece.endswith(_BROKEN):
                self._print(piece)

    def end(self) -> None:
        self._print(self._waiting_text())

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _waiting_text(self) -> str:
        before, whole = self._decode(self._printed), self._decode(self._printed + self._waiting)
        # One broken byte can turn the bytes before it into broken ones too.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._waiting)

    def _print(self, piece: str) -> None:
        self._printed, self._waiting = self._waiting, []
        self.text += piece
        print(piece, end="", flush=True)

    def speed(self) -> str:
        _, first, *rest = self._times
        rate = f", {len(rest) / (rest[-1] - first):.1f} tok/s" if rest else ""
        share = self._drafts.accepted_share
        drafts = "" if share is None else f", {share:.0%} of {self._drafts.checked} drafts accepted"
        return f"[{1 + len(rest)} tokens{rate}, the first after {first - self._start:.2f} s{drafts}]"
