"""Finds the GGUF file that a source names."""

import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from torchwick._gguf.file import GgufFile

_HUB_SOURCE = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+):(?P<quantization>[\w-]+)", re.ASCII)
# A vision model's projector carries the same quantisation names as the model.
_OTHER_FILES = "*mmproj*"


def _download(repository: str, quantization: str) -> Path:
    any_case = "".join(f"[{each.lower()}{each.upper()}]" if each.isalpha() else each for each in quantization)
    patterns = [f"{start}{any_case}{end}.gguf" for start in ("", "*[./-]") for end in ("", "-*-of-*")]
    try:
        folder = Path(
            huggingface_hub.snapshot_download(repository, allow_patterns=patterns, ignore_patterns=_OTHER_FILES)
        )
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
        if found := list(filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=_OTHER_FILES)):
            return folder / min(found, key=lambda name: (len(name), name))
        offered = [name for name in huggingface_hub.list_repo_files(repository) if name.endswith(".gguf")]
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load {repository}:{quantization}: {error}") from None
    raise OSError(f"{repository} has no {quantization} file. Its GGUF files are: {', '.join(offered) or 'none'}")


def open_if_gguf(source: str) -> GgufFile | None:
    """Any file is taken for GGUF, since other checkpoints are folders."""
    path = Path(source)
    if not path.exists() and (hub := _HUB_SOURCE.fullmatch(source)):
        return GgufFile(_download(**hub.groupdict()))
    return GgufFile(path) if not path.is_dir() and (path.exists() or path.suffix.lower() == ".gguf") else None
