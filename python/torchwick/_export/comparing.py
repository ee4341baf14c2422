"""Runs an export's own tokenizer and chat template in Node.js, and compares what they give with Python's."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchwick._web import web_folder
from torchwick._weights import probes

_NODE_SECONDS = 120


class Differences(NamedTuple):
    """What the page does otherwise than Python, for each input where that is so."""

    of_tokenizer: list[str]
    of_template: list[str]


class _Chat(NamedTuple):
    messages: probes.Messages
    # The time at which Python made the prompt.
    second: int
    prompt: str


def _unequal(rows: Sequence[tuple[Any, Any, Any]]) -> list[str]:
    """Each row has an input, the page's result or its error, and Python's result."""
    return [
        f"for {given!r} it fails ({actual['error']})"
        if isinstance(actual, dict)
        else f"for {given!r} it gives {actual!r}, and Python {expected!r}"
        for given, actual, expected in rows
        if actual != expected
    ]


def _run_page(site: Path, question: dict[str, Any]) -> Any:
    # Node.js takes a .js file for a module only beside this.
    (marker := site / "package.json").write_text('{"type": "module"}')
    try:
        command = ["node", str(web_folder() / "compare.js"), str(site)]
        given = json.dumps(question).encode()
        return json.loads(
            subprocess.run(command, input=given, capture_output=True, check=True, timeout=_NODE_SECONDS).stdout
        )
    finally:
        marker.unlink()


def differences(
    site: Path,
    entry: dict[str, Any],
    tokenizer: Any,
    texts: Sequence[str] = probes.TEXTS,
    conversations: Sequence[probes.Messages] = probes.CONVERSATIONS,
) -> Differences:
    """`entry` is the tokenizer's in the manifest. A conversation that Python's template refuses is left out."""
    chats = []
    for messages in conversations if entry["chatTemplate"] else ():
        second, (prompt,) = probes.prompts_for(messages, tokenizer)
        if prompt is not None:
            chats.append(_Chat(messages, second, prompt))
    texts = [*texts, *(chat.prompt for chat in chats)]
    ids = [tokenizer.encode(text) for text in texts]
    answer = _run_page(site, {"entry": entry, "texts": texts, "ids": ids, "chats": chats})
    decoded = [tokenizer.backend_tokenizer.decode(each, skip_special_tokens=True) for each in ids]
    tokenized = [*zip(texts, answer["ids"], ids, strict=True), *zip(ids, answer["texts"], decoded, strict=True)]
    filled = [(chat.messages, own, chat.prompt) for chat, own in zip(chats, answer["prompts"], strict=True)]
    return Differences(_unequal(tokenized), _unequal(filled))
