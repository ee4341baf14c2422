"""Finds the GGUF file that a source names. It chooses among several as llama.cpp does."""

import glob
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

import huggingface_hub
from _torchwick_startup.paths import HUB_SOURCE

from torchwick._weights.files import refusing
from torchwick._weights.gguf.file import SHARD_NAME, GgufFile, shard_names
from torchwick._weights.gguf.remote import check_on_hub
from torchwick._weights.hub import cache_of, commit_of

_USUAL_QUANTIZATION = "Q4_K_M"
_DEFAULT = None, "latest"
# Vision projectors, drafters and importance matrices carry the same quantisation names as their model.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_GENERAL_WORDS = re.compile(r"mmproj|model|gguf|b?fp?(16|32)|i?q\d(_(\d|k|x*[sml]|nl))+(?![a-z])")
_OTHER_WEIGHTS = (".safetensors", ".bin")


def _models_among(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by its name without the number of a shard."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(name).name):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(f"{shard[1]}.gguf" if shard else name, []).append(name)
    return models


def _named(models: Iterable[str], quantization: str) -> str | None:
    pattern = re.compile(rf"(^|[-._/]){re.escape(quantization)}[-.]", re.IGNORECASE)
    return min(filter(pattern.search, models), key=lambda name: (len(name), name), default=None)


def _has_other_weights(names: Iterable[str]) -> bool:
    return any(name.endswith(_OTHER_WEIGHTS) for name in names)


def _chosen(models: Collection[str], quantization: str | None) -> str | None:
    if quantization not in _DEFAULT:
        return _named(models, str(quantization))
    return _named(models, _USUAL_QUANTIZATION) or (next(iter(models)) if len(models) == 1 else None)


def _is_whole(path: Path) -> bool:
    return all(path.with_name(name).is_file() for name in shard_names(path.name))


def _cached_files(repository: str) -> dict[str, Path]:
    """The best copy of each file, from all snapshots: one with all its shards, then that of `main`, then the newest.

    Shards of different snapshots are never mixed, since they may be of different versions.
    """
    cache = cache_of(repository)
    main = commit_of(cache, "main")
    copies = [
        ((_is_whole(path), snapshot.name == main, path.lstat().st_mtime_ns), path.relative_to(snapshot), path)
        for snapshot in cache.glob("snapshots/*")
        for path in snapshot.rglob("*")
        if path.is_file()
    ]
    return {name.as_posix(): path for _, name, path in sorted(copies)}


def _fetch(source: str, shards: list[str], is_cached: bool, for_model: bool) -> Path:
    repository, patterns = source.partition(":")[0], [glob.escape(name) for name in shards]
    with refusing(source, "it cannot be downloaded"):
        is_new = not is_cached or any(
            huggingface_hub.hf_hub_download(repository, name, dry_run=True).will_download for name in shards
        )
    # A version that we cannot load must not take the place of one in the cache.
    if is_new and (for_model or is_cached):
        check_on_hub(repository, shards)
    with refusing(source, "it cannot be downloaded"):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns), shards[0])


def _download(repository: str, quantization: str | None, for_model: bool) -> Path | None:
    """None if no quantisation is named and the repository is not one of GGUF files.

    The hub's version comes first. Where there is none to be had, the cache's serves.
    """
    wanted, files = _USUAL_QUANTIZATION if quantization in _DEFAULT else quantization, _cached_files(repository)
    if quantization is None and _has_other_weights(files):
        return None
    cached, whole = _models_among(files), _models_among(name for name, path in files.items() if _is_whole(path))
    try:
        listed = huggingface_hub.list_repo_files(repository)
    except Exception as error:  # Its HTTP client has errors of its own.
        listed = []
        if quantization is not None and not cached:
            raise OSError(f"cannot load {repository}:{wanted}: {error}") from None
    offered = _models_among(listed)
    if quantization is None and (_has_other_weights(listed) or not (offered or cached)):
        return None

    # The last resort lacks a shard, which opening it will name.
    choices = (_chosen(each, quantization) for each in (offered | whole, whole, offered, cached))
    if (chosen := next(filter(None, choices), None)) is None:
        names = ", ".join(offered or cached) or "none"
        raise OSError(f"{repository} has no {wanted} file. Its GGUF files are: {names}")
    if chosen not in offered:
        return files[cached[chosen][0]]
    spare = files[whole[name][0]] if (name := _chosen(whole, quantization)) else None
    try:
        path = _fetch(f"{repository}:{wanted}", offered[chosen], chosen in whole, for_model)
    except OSError:
        if spare is None:
            raise
        return spare
    # If the hub stops answering, `snapshot_download` gives a folder that may lack the file.
    return path if spare is None or _is_whole(path) else spare


def _only_model_in(folder: Path) -> Path | None:
    names = [path.name for path in folder.iterdir()]
    models = _models_among(names)
    if _has_other_weights(names) or not models:
        return None
    if len(models) > 1:
        raise OSError(f"{folder} holds several GGUF models; name one of them: {', '.join(models)}")
    return folder / next(iter(models.values()))[0]


def open_if_gguf(source: Path | str, for_model: bool = True) -> GgufFile | None:
    """Text is a name on the hub. Any file is taken for GGUF, since other checkpoints are folders.

    Unless it is `for_model`, a file is downloaded whatever its architecture.
    """
    if isinstance(source, Path):
        path = _only_model_in(source) if source.is_dir() else source
    else:
        hub = HUB_SOURCE.fullmatch(source)
        path = _download(hub["repository"], hub["quantization"], for_model) if hub else None
    return None if path is None else GgufFile(path)


def _words_in(name: str) -> list[str]:
    """Those that tell one model from another."""
    return re.findall("[a-z0-9]+", _GENERAL_WORDS.sub(" ", PurePosixPath(name).name.lower()))


def _projector_among(names: Iterable[str], model: str) -> str | None:
    """One that names another model is not for this one. A model's name may have further words anywhere."""
    own = _words_in(model)

    def fits(name: str) -> bool:
        return set(_words_in(name)) <= set(own) or "".join(_words_in(name)) in "".join(own)

    def rank(name: str) -> tuple[int, bool, str]:
        return -len("".join(_words_in(name))), not re.search("fp?16", name.lower()), name

    files = [name for name in names if name.lower().endswith(".gguf")]
    projectors = [name for name in files if "mmproj" in PurePosixPath(name).name.lower()]
    return min(filter(fits, projectors), key=rank, default=None)


def open_projector(source: Path | str, file: GgufFile) -> GgufFile:
    """The `mmproj` file that lies beside a model's, or in its repository."""
    if isinstance(source, Path):
        paths = {path.name: path for path in file.path.parent.iterdir()}
    else:
        repository = source.partition(":")[0]
        paths = _cached_files(repository)
        if _projector_among(paths, file.path.name) is None:
            with refusing(source, "its mmproj file cannot be downloaded"):
                if chosen := _projector_among(huggingface_hub.list_repo_files(repository), file.path.name):
                    paths[chosen] = Path(huggingface_hub.hf_hub_download(repository, chosen))
    if (chosen := _projector_among(paths, file.path.name)) is None:
        raise file.refusal("it has no vision tower: that is in an mmproj file, and none for this model lies beside it")
    return GgufFile(paths[chosen])
