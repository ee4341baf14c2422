"""Streams a reply to stdout."""

import sys
import time
from collections.abc import Collection
from typing import Any

from _torchwick_startup.chat import thoughts
from _torchwick_startup.chat.progress import shader_progress
from _torchwick_startup.extension import core

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Enough to hold one character's bytes, and to show whether the next token starts a word.
_CONTEXT_TOKENS = 6
_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"
# A terminal would obey these.
_CONTROLS = {code: _BROKEN for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n\r"}


class Tally:
    """Of the drafts since it was made."""

    def __init__(self) -> None:
        self._start = core.stats()

    def _since(self, counter: str) -> int:
        return core.stats()[counter] - self._start[counter]

    @property
    def checked(self) -> int:
        return self._since("drafts_checked")

    @property
    def accepted_share(self) -> float | None:
        return self._since("drafts_accepted") / self.checked if self.checked else None


class Printer:
    """Prints each character as soon as it is whole. The reply to a raw `prompt` continues its text."""

    def __init__(self, tokenizer: Any, prompt: list[int], ends: Collection[int] = (), is_raw: bool = False) -> None:
        self.text = ""
        self.progress = shader_progress()
        self._tokenizer, self._ends = tokenizer, ends
        self._printed = prompt[-_CONTEXT_TOKENS:] if is_raw else []
        self._waiting: list[int] = []
        self._is_terminal = sys.stdout.isatty()
        self._is_thinking, self._tail = (
            thoughts.opens_a_thought(self._decode(prompt[-4 * _CONTEXT_TOKENS :], False)),
            "",
        )
        self._start = time.perf_counter()
        self._times: list[float] = []
        self._drafts = Tally()

    def put(self, token: int) -> None:
        self._times.append(time.perf_counter())
        self.progress.stop()
        if token not in self._ends:
            self._waiting.append(token)
            piece = self._waiting_text()
            if piece and not piece.endswith(_BROKEN):
                self._print(piece)

    def end(self) -> None:
        self._print(self._waiting_text())

    def _decode(self, tokens: list[int], skips_special: bool = True) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=skips_special, clean_up_tokenization_spaces=False)
        )

    def _waiting_text(self) -> str:
        before, whole = self._decode(self._printed), self._decode(self._printed + self._waiting)
        # One broken byte can turn the bytes before it into broken ones too.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._waiting)

    def _for_terminal(self, piece: str) -> str:
        self._tail = self._tail[-thoughts.LONGEST_MARK :] + self._decode(self._waiting, False)
        was_thinking, self._is_thinking = self._is_thinking, thoughts.is_thinking(self._tail, self._is_thinking)
        shown = piece.translate(_CONTROLS)
        return f"{_DIM}{shown}{_NORMAL}" if was_thinking or self._is_thinking else shown

    def _print(self, piece: str) -> None:
        shown = self._for_terminal(piece) if self._is_terminal else piece
        self._printed, self._waiting = self._waiting, []
        self.text += piece
        print(shown, end="", flush=True)

    def speed(self) -> str:
        first, *rest = self._times
        rate = f", {len(rest) / (rest[-1] - first):.1f} tok/s" if rest else ""
        share = self._drafts.accepted_share
        drafts = "" if share is None else f", {share:.0%} of {self._drafts.checked} drafts accepted"
        return f"[{1 + len(rest)} tokens{rate}, the first after {first - self._start:.2f} s{drafts}]"
