"""Tells a file or folder from a name on the hub."""

import os
import re
from pathlib import Path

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
