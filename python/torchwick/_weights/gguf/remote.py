"""Checks a GGUF file on the hub by its header alone, so that an unsupported one is never downloaded."""

import contextlib
import os
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.weights import plan_loading

# Most headers take one or two of these.
_REQUEST_BYTES = 8 * 2**20


class _UnreachableError(Exception):
    """Says nothing about the file."""


class _Sketch:
    """A local file of a remote one's size, with only the parts that were asked for. Its holes take no room."""

    def __init__(self, remote: Any, path: Path) -> None:
        self._remote, self._path, self._parts = remote, path, set[int]()
        with path.open("wb") as file:
            file.truncate(remote.size)

    def fetch(self, start: int, end: int) -> None:
        for part in range(start // _REQUEST_BYTES, (end - 1) // _REQUEST_BYTES + 1):
            if part not in self._parts:
                self._parts.add(part)
                try:
                    with self._path.open("r+b") as file:
                        file.seek(self._remote.seek(part * _REQUEST_BYTES))
                        file.write(self._remote.read(_REQUEST_BYTES))
                except Exception as error:
                    raise _UnreachableError from error


def check_on_hub(repository: str, shards: list[str]) -> None:
    """If the hub gives no parts of files, the whole download will show what there is to know."""
    with contextlib.ExitStack() as stack, contextlib.suppress(_UnreachableError):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        sketches = {}
        try:
            for name in shards:
                remote = stack.enter_context(
                    huggingface_hub.HfFileSystem().open(f"{repository}/{name}", cache_type="none")
                )
                path = folder / PurePosixPath(name).name
                sketches[path] = _Sketch(remote, path)
        except Exception as error:  # Its HTTP client has errors of its own.
            raise _UnreachableError from error
        try:
            plan_loading(GgufFile(next(iter(sketches)), {path: each.fetch for path, each in sketches.items()}))
        except OSError as refusal:
            raise OSError(str(refusal).replace(f"{folder}{os.sep}", f"{repository}/")) from None
