"""Keeps every system turn of a conversation in front of the model."""

import functools
from typing import Any

_ROLES = ("system", "developer")
Message = dict[str, Any]


class Instructions(dict[str, Any]):
    """The system turn of a Responses request's `instructions`. Unlike other turns, the next response leaves it out."""


def _writes_all(tokenizer: Any, template: str, roles: tuple[str, ...]) -> bool:
    chat = [{"role": role, "content": f"Turn number {number}."} for number, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    except Exception:  # A template may raise anything.
        return False
    return all(turn["content"] in text for turn in chat)


@functools.lru_cache(maxsize=16)
def _takes_only_one(tokenizer: Any, template: str) -> bool:
    """Some templates raise at a second system turn, as Qwen3.5's does, and some drop it."""
    several = ("system", "system", "user", "assistant", "system", "user")
    return _writes_all(tokenizer, template, ("system", "user")) and not _writes_all(tokenizer, template, several)


def _joined(contents: list[Any]) -> Any:
    """vLLM has made each a text, or each a list of parts, as the template wants them."""
    if all(isinstance(each, str) for each in contents):
        return "\n\n".join(contents)
    parts: list[Any] = []
    for content in contents:
        first, *rest = [{"type": "text", "text": content}] if isinstance(content, str) else content
        # One part, since templates differ in what they put between parts, and some read only the first.
        if parts and "text" in parts[-1] and "text" in first:
            first = {"type": "text", "text": f"{parts.pop()['text']}\n\n{first['text']}"}
        parts += [first, *rest]
    return parts


def fitted(conversation: list[Message], tokenizer: Any, template: str) -> list[Message]:
    """Where the template takes only one leading system turn, all become that one."""
    if not any(turn["role"] in _ROLES for turn in conversation[1:]) or not _takes_only_one(tokenizer, template):
        return conversation
    contents = [turn["content"] for turn in conversation if turn["role"] in _ROLES and turn.get("content")]
    return [{"role": "system", "content": _joined(contents)}, *(t for t in conversation if t["role"] not in _ROLES)]
