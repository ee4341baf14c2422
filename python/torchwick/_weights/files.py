"""The files of a folder, or of a repository on the hub."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers.utils.hub import cached_file

_SETTINGS_FILES = (".json", ".jinja")


@contextlib.contextmanager
def refusing(source: Path | str, what: str) -> Iterator[None]:
    """The libraries raise errors of many classes for a bad file, and the docs promise one."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except (OSError, ValueError, ImportError) as error:
        raise OSError(f"cannot load {source}: {error}") from None
    except Exception as error:
        raise OSError(f"cannot load {source}: {what} ({type(error).__name__}: {error})") from None


def find_file(source: Path | str, name: str) -> str | None:
    quiet = ("missing_entries", "gated_repo", "connection_errors")
    with refusing(source, "it cannot be reached"):
        return cached_file(str(source), name, **{f"_raise_exceptions_for_{each}": False for each in quiet})


@contextlib.contextmanager
def readable(source: Path | str) -> Iterator[str]:
    """The source, or a stand-in for a folder whose settings have a byte order mark, which transformers refuses."""
    files = list(source.absolute().iterdir()) if isinstance(source, Path) else []
    texts = {file: file.read_bytes() for file in files if file.suffix in _SETTINGS_FILES and file.is_file()}
    if not any(text.startswith(codecs.BOM_UTF8) for text in texts.values()):
        yield str(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            if file in texts:
                Path(folder, file.name).write_bytes(texts[file].removeprefix(codecs.BOM_UTF8))
            else:
                Path(folder, file.name).symlink_to(file)
        yield folder
