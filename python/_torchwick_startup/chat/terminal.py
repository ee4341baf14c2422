"""Reads a chat's messages, from a terminal or a pipe."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def as_typed(text: str) -> str:
    """Without what Windows adds to a file that is piped in."""
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").removesuffix("\r")


def _history() -> Any:
    from prompt_toolkit import history

    path = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "torchwick", "history")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        path.chmod(0o600)
    except OSError:
        return history.InMemoryHistory()
    return history.FileHistory(path)


def _line_reader() -> Callable[[str], str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return lambda prompt: as_typed(input(prompt))
    import prompt_toolkit

    # It would wait for an answer from terminals that give none, and warn of them.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    session = prompt_toolkit.PromptSession[str](history=_history())
    return lambda prompt: session.prompt([("ansicyan", prompt)])


def message_reader() -> Callable[[], str]:
    """The result raises EOFError at the end of the input."""
    read_line = _line_reader()

    def read() -> str:
        print()
        lines = [read_line("> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], read_line(". ")
        return "\n".join(lines).strip()

    return read
