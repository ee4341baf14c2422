"""Checks a GGUF file on the hub by its header alone, so that an unsupported one is never downloaded."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.weights import plan_loading

# Most headers take one or two of these.
_REQUEST_BYTES = 8 * 2**20


class _UnreachableError(Exception):
    """Says nothing about the file."""


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's HTTP client has errors of its own.
        raise _UnreachableError from error


class _RemoteBytes:
    """Fetches the parts of a file that are asked for, and keeps them in memory."""

    def __init__(self, remote: Any) -> None:
        self._remote, self._parts = remote, dict[int, bytes]()

    def __len__(self) -> int:
        return int(self._remote.size)

    def _part_at(self, start: int) -> bytes:
        if start not in self._parts:
            with _reaching():
                self._remote.seek(start)
                self._parts[start] = self._remote.read(_REQUEST_BYTES)
            if len(self._parts[start]) != min(_REQUEST_BYTES, len(self) - start):
                raise _UnreachableError
        return self._parts[start]

    def __getitem__(self, span: slice) -> bytes:
        start, end, _ = span.indices(len(self))
        firsts = range(start - start % _REQUEST_BYTES, end, _REQUEST_BYTES)
        return b"".join([self._part_at(first)[max(start - first, 0) : end - first] for first in firsts])


def check_on_hub(repository: str, shards: list[str]) -> None:
    """If the hub gives no parts of files, the whole download will show what there is to know."""
    with contextlib.ExitStack() as stack, contextlib.suppress(_UnreachableError):
        # A shared instance would remember the sizes that files had before.
        hub = huggingface_hub.HfFileSystem(skip_instance_cache=True)

        def contents_of(path: Path) -> _RemoteBytes:
            if path not in [Path(repository, name) for name in shards]:
                raise FileNotFoundError
            with _reaching():
                return _RemoteBytes(stack.enter_context(hub.open(path.as_posix(), cache_type="none")))

        plan_loading(GgufFile(Path(repository, shards[0]), contents_of))
