"""Opens the files of a checkpoint, and gives one kind of error for a bad one."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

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


@contextlib.contextmanager
def readable(source: Path) -> Iterator[str]:
    """The folder, or a stand-in for one whose settings have a byte order mark, which transformers refuses."""
    files = list(source.absolute().iterdir())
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
