"""Keeps compiled modules on disk. An entry is one zip file, whose checksums show any damage."""

import contextlib
import functools
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

from _torchwick_startup.extension import core
from _torchwick_startup.paths import plans_folder, replacing

MOST_BYTES = 2**30
_MANIFEST = "manifest.json"
_LIBRARIES = ("torch", "transformers", "tokenizers", "gguf", "kernels", "vllm")
# Those that may change a plan, or where a name on the hub leads.
_VARIABLES = re.compile(
    r"TORCHWICK_(?!(DEBUG|STRICT|TIMEOUT|SHADER_FOLDER|MEMORY_LIMIT|ALLOWED_HOSTS|PLAN_CACHE)$).*"
    r"|HF_(HOME|HUB_CACHE|ENDPOINT)|XDG_CACHE_HOME"
)


class Origin(NamedTuple):
    """The files and folders that an entry was made from, and the commit of each repository on the hub."""

    paths: list[Path]
    commits: dict[str, str]


class Entry(NamedTuple):
    manifest: dict[str, Any]
    files: dict[str, bytes]


def _stamp(path: Path) -> list[int] | None:
    """A copy may keep a file's time of modification, but not its time of change."""
    try:
        found = path.stat()
    except OSError:
        return None
    return [] if path.is_dir() else [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]


def stamps_of(paths: Iterable[Path]) -> dict[str, Any]:
    """A folder has those of its files, and of its chat templates."""

    def inside(path: Path) -> dict[str, Any]:
        return {each.name: _stamp(each) for each in (*path.glob("*"), *path.glob("additional_chat_templates/*"))}

    return {str(path.absolute()): inside(path) if path.is_dir() else _stamp(path) for path in paths}


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


@functools.cache
def _software() -> list[Any]:
    """Our own files stand for our version, which stays the same from one commit to the next."""
    specs = filter(None, map(util.find_spec, ("torchwick", "_torchwick_startup")))
    folders = sorted({Path(each) for spec in specs for each in spec.submodule_search_locations or ()})
    ours = sorted(
        path
        for each in folders
        for path in each.rglob("*.*")
        if path.suffix in (".py", ".so", ".pyd", ".dylib", ".dll")
    )
    return [stamps_of(ours), *map(_version, _LIBRARIES)]


def key_for(options: Mapping[str, Any]) -> str:
    """With all else that a plan depends on, but for the model's files: those are known only once it has been loaded."""
    variables = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    described = [options, variables, _software(), core.library_choice()[0], core.device_adapters()]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def read(key: str) -> Entry | None:
    """None if it is missing or damaged, or if a file that it was made from has changed."""
    if (place := plans_folder()) is None:
        return None
    try:
        with zipfile.ZipFile(place / f"{key}.zip") as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["key"] != key or manifest["stamps"] != stamps_of(map(Path, manifest["stamps"])):
                return None
            entry = Entry(manifest, {name: archive.read(name) for name in manifest["files"]})
    except Exception:  # zipfile has many errors for a damaged file.
        return None
    with contextlib.suppress(OSError):
        os.utime(place / f"{key}.zip")
    return entry


def is_current(entry: Entry) -> bool:
    """Whether the hub has no other version. Where it cannot be reached, the one in its cache serves."""
    for repository, commit in entry.manifest["commits"].items():
        import huggingface_hub

        with contextlib.suppress(Exception):  # Its HTTP client has errors of its own.
            if (
                huggingface_hub.model_info(repository, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT).sha
                != commit
            ):
                return False
    return True


def can_write() -> bool:
    if (place := plans_folder()) is None:
        return False
    with contextlib.suppress(OSError):
        place.mkdir(parents=True, exist_ok=True)
    return place.is_dir() and os.access(place, os.W_OK)


def _make_room(place: Path) -> None:
    """What was used longest ago goes first. That includes what a process left when it was killed."""
    ours = [each for pattern in ("?" * 64 + ".zip", f".{'?' * 64}.*.tmp") for each in place.glob(pattern)]
    total = 0
    for found, path in sorted(((each.stat(), each) for each in ours), key=lambda pair: -pair[0].st_mtime_ns):
        if (total := total + found.st_size) > MOST_BYTES:
            path.unlink(missing_ok=True)


def write(key: str, stamps: dict[str, Any], commits: dict[str, str], entry: Entry) -> None:
    """`stamps` are from before the model was read. Raises OSError."""
    if (place := plans_folder()) is None:
        return
    manifest = entry.manifest | {"key": key, "stamps": stamps, "commits": commits, "files": list(entry.files)}
    with replacing(place / f"{key}.zip") as file, zipfile.ZipFile(file, "w") as archive:
        for name, contents in {_MANIFEST: json.dumps(manifest).encode(), **entry.files}.items():
            archive.writestr(name, contents)
    # Another process may be doing the same.
    with contextlib.suppress(FileNotFoundError):
        _make_room(place)
