"""Tells a file or folder from a name on the hub, and says where our own files go."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# A name, with or without an owner, and perhaps a quantisation.
HUB_SOURCE = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<quantization>[\w.-]+))?", re.ASCII)
_FILE_ENDINGS = (".gguf", ".json", ".safetensors", ".bin")


def local_path(source: str | os.PathLike[str]) -> Path | None:
    """None for a name on the hub. Raises FileNotFoundError for anything else that does not exist."""
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))
    if text and os.path.exists(path):
        return path
    if HUB_SOURCE.fullmatch(text) and not text.lower().endswith(_FILE_ENDINGS):
        return None
    raise FileNotFoundError(f"cannot load {text or repr(text)}: No such file or directory")


def cache_folder() -> Path:
    """Beside torch's own caches."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return Path(os.path.expanduser(os.environ.get("TORCH_HOME", usual)), "torchwick")


def plans_folder() -> Path | None:
    """For compiled modules and shaders. None if that cache is turned off."""
    given = os.environ.get("TORCHWICK_PLAN_CACHE")
    return None if given == "0" else Path(os.path.expanduser(given)) if given else cache_folder() / "plans"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Others see the old file or the whole new one, which only its owner can read."""
    descriptor, draft = tempfile.mkstemp(".tmp", f".{path.name[:64]}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
