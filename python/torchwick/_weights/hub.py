"""Finds a checkpoint's files: in its folder, or among the versions of its repository in the hub's cache.

The hub's current version comes first. Where that cannot be had or opened, any cached one serves. Files of different
versions are never mixed.
"""

import fnmatch
import glob
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import huggingface_hub

from torchwick._weights.shards import WEIGHT_FILES, first_file, weight_map

_Result = TypeVar("_Result")

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "*.spm", "tekken.json", "vocab.*")
# All that transformers and PEFT read of a repository, beside its weights.
_SETTINGS = (
    *VOCABULARIES,
    *("*config.json", "*.index.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("bpe.codes", "emoji.json", "normalizer.json", "chat_template.*", "*.py"),
)
_TEMPLATES = "additional_chat_templates/"
_WEIGHTS = ADAPTER_FILES + WEIGHT_FILES


def cache_of(repository: str) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def commit_of(cache: Path, revision: str) -> str | None:
    """The commit that a branch or tag stood at when it was last downloaded."""
    reference = cache / "refs" / revision
    return reference.read_text().strip() if reference.is_file() else None


def has_any(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _is_setting(name: str) -> bool:
    return name.startswith(_TEMPLATES) or ("/" not in name and any(fnmatch.fnmatch(name, each) for each in _SETTINGS))


def _weight_files(first: Path) -> set[str]:
    try:
        return set(weight_map(first).values()) if first.suffix == ".json" else {first.name}
    except (OSError, ValueError, LookupError, TypeError):
        # Loading says what is wrong with the index.
        return set()


def _has_weights(folder: Path) -> bool:
    first = first_file(folder, _WEIGHTS)
    return first is not None and all((folder / name).is_file() for name in _weight_files(first))


class Files:
    """Text is a repository's name. Only its settings are downloaded, until its weights are asked for."""

    def __init__(self, source: Path | str, revision: str | None = None) -> None:
        self.source, self._revision = source, revision
        # The snapshot of the hub's current version, and the first of its weight files there.
        self._current: Path | None = None
        self._first_weights: str | None = None
        self._failure: Exception | None = None
        self._folders = [source] if isinstance(source, Path) else self._fetch_settings()
        if not self._folders:
            raise OSError(f"cannot load {source}: {self._failure or 'it holds no checkpoint'}")

    @property
    def _cache(self) -> Path:
        return cache_of(str(self.source))

    def _download(self, folder: Path, names: Iterable[str]) -> None:
        if missing := [glob.escape(name) for name in names if not (folder / name).is_file()]:
            huggingface_hub.snapshot_download(str(self.source), revision=self._revision, allow_patterns=missing)

    def _fetch_settings(self) -> list[Path]:
        try:
            timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
            about = huggingface_hub.model_info(str(self.source), revision=self._revision, timeout=timeout)
            folder, listed = (
                self._cache / "snapshots" / str(about.sha),
                [each.rfilename for each in about.siblings or ()],
            )
            self._download(folder, filter(_is_setting, listed))
            self._current, self._first_weights = folder, next((each for each in _WEIGHTS if each in listed), None)
        except Exception as error:  # Its HTTP client has errors of its own.
            self._failure = error
        return self._snapshots()

    def _fetch_weights(self) -> None:
        if self._current is None or self._first_weights is None:
            return
        first, self._first_weights = self._current / self._first_weights, None
        try:
            self._download(self._current, _weight_files(first))
        except Exception as error:
            self._failure = error
        self._folders = self._snapshots()

    def _snapshots(self) -> list[Path]:
        """The best comes first. One with weights is preferred for its settings too, so that the two fit."""
        commit = commit_of(self._cache, self._revision or "main")
        named = self._revision if commit is None else commit

        def rank(folder: Path) -> tuple[bool, bool, bool, int]:
            is_current = folder == self._current
            is_whole = _has_weights(folder) or (is_current and self._first_weights is not None)
            return is_whole, is_current, folder.name == named, folder.stat().st_mtime_ns

        folders = list(self._cache.glob("snapshots/*"))
        if self._revision not in (None, "main"):
            folders = [each for each in folders if each == self._current or each.name.startswith(str(named))]
        return sorted(folders, key=rank, reverse=True)

    @property
    def folder(self) -> Path:
        return self._folders[0]

    @property
    def is_only_cached(self) -> bool:
        """Whether `folder` is a version that the hub does not offer now."""
        return not isinstance(self.source, Path) and self.folder != self._current

    def read(self, reader: Callable[[Path], _Result], needs: Iterable[str], with_weights: bool = False) -> _Result:
        """Calls `reader` with each folder that has a file matching one of `needs`, until it raises no OSError."""
        if with_weights:
            self._fetch_weights()
        folders = [each for each in self._folders if has_any(each, needs)]
        errors: list[str] = []
        for folder in folders or self._folders[:1]:
            try:
                result = reader(folder)
            except OSError as error:
                if isinstance(self.source, Path):
                    raise
                errors.append(str(error).replace(str(folder), self.source))
                continue
            if errors:
                warnings.warn(f"an earlier version of {self.source} is used, from the cache: {errors[0]}", stacklevel=2)
            if with_weights:
                self._folders.sort(key=lambda each: each != folder)
            return result
        raise OSError(errors[0] + (f". It could not be downloaded: {self._failure}" if self._failure else ""))
