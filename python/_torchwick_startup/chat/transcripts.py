"""The files of `/save` and `/load`."""

import base64
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from _torchwick_startup.chat.pictures import Picture, read_image
from _torchwick_startup.chat.prompts import Message
from _torchwick_startup.paths import replacing

_FORMAT, _VERSION = "torchwick-chat", 1
_MOST_BYTES = 2**28


class Transcript(NamedTuple):
    system: str | None
    think: bool | None
    messages: list[Message]


def _as_text(picture: Picture) -> str:
    picture.image.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def _is_message(fields: Any) -> bool:
    if not isinstance(fields, dict) or fields.keys() - {"role", "content", "images"}:
        return False
    images = fields.get("images", [])
    texts = [fields.get("content"), *(images if isinstance(images, list) else [None])]
    return fields.get("role") in ("user", "assistant") and all(isinstance(each, str) for each in texts)


def _fields_in(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is not a file of at most {_MOST_BYTES // 2**20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a saved chat: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a saved chat")
    return fields


def save(path: Path, transcript: Transcript) -> None:
    if path.exists():
        try:
            _fields_in(path)
        except ValueError:
            raise ValueError(f"{path} exists and is not a saved chat, so it is not replaced") from None
    messages = [
        {"role": each.role, "content": each.text}
        | ({"images": [*map(_as_text, each.pictures)]} if each.pictures else {})
        for each in transcript.messages
    ]
    fields = {"format": _FORMAT, "version": _VERSION, **transcript._asdict(), "messages": messages}
    if len(contents := json.dumps(fields, ensure_ascii=False, indent=2).encode()) >= _MOST_BYTES:
        raise ValueError(f"the chat takes more than the {_MOST_BYTES // 2**20} MiB that a file may have")
    try:
        with replacing(path.resolve()) as file:
            file.write(contents + b"\n")
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path, picture_of: Callable[[Any], Picture]) -> Transcript:
    fields = _fields_in(path)
    if fields.get("version") != _VERSION:
        raise ValueError(f"{path} has version {fields.get('version')} of the format, and this release reads {_VERSION}")
    if unknown := sorted(fields.keys() - {"format", "version", *Transcript._fields}):
        raise ValueError(f"{path} has the unknown key {unknown[0]!r}")
    system, think, messages = map(fields.get, Transcript._fields)
    has_messages = isinstance(messages, list) and all(map(_is_message, messages))
    if not (has_messages and isinstance(system, str | None) and isinstance(think, bool | None)):
        raise ValueError(f"{path} is damaged: it needs messages with a role and a content")

    def pictures_in(message: dict[str, Any]) -> tuple[Picture, ...]:
        return tuple(picture_of(read_image(io.BytesIO(base64.b64decode(each)))) for each in message.get("images", ()))

    return Transcript(
        system, think, [Message(each["role"], each["content"], pictures_in(each)) for each in messages or ()]
    )
