"""Finds the GGUF file that a source names. It chooses among several as llama.cpp does."""

import contextlib
import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import huggingface_hub
from _torchwick_startup.paths import HUB_SOURCE

from torchwick._weights.files import refusing
from torchwick._weights.gguf.file import SHARD_NAME, GgufFile
from torchwick._weights.gguf.remote import check_on_hub

_USUAL_QUANTIZATION = "Q4_K_M"
# Vision projectors, drafters and importance matrices carry the same quantisation names as their model.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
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


def _cached_files(repository: str) -> tuple[Path, set[str]]:
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    with contextlib.suppress(OSError):
        folder = cache / "snapshots" / (cache / "refs" / "main").read_text().strip()
        return folder, {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return cache, set()


def _download(repository: str, quantization: str | None, for_model: bool) -> Path | None:
    """None if no quantisation is named and the repository is not one of GGUF files."""
    folder, cached = _cached_files(repository)
    if quantization is None and _has_other_weights(cached):
        return None
    try:
        listed = huggingface_hub.list_repo_files(repository)
    except Exception as error:  # Its HTTP client has errors of its own. Without the hub, the cache may serve.
        listed = []
        if quantization is not None and not _models_among(cached):
            raise OSError(f"cannot load {repository}:{quantization}: {error}") from None
    models = _models_among({*listed, *cached})
    if quantization is None and (_has_other_weights(listed) or not models):
        return None

    is_default = quantization in (None, "latest")
    wanted = _USUAL_QUANTIZATION if is_default else str(quantization)
    chosen = _named(models, wanted) or (next(iter(models)) if is_default and len(models) == 1 else None)
    if chosen is None:
        offered = ", ".join(_models_among(listed or cached)) or "none"
        raise OSError(f"{repository} has no {wanted} file. Its GGUF files are: {offered}")
    if for_model and listed and not cached.issuperset(models[chosen]):
        check_on_hub(repository, models[chosen])
    if listed:
        try:
            patterns = [glob.escape(name) for name in models[chosen]]
            folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
        except Exception as error:
            raise OSError(f"cannot load {repository}:{wanted}: {error}") from None
    return folder / models[chosen][0]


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


def _projector_among(names: Iterable[str], model: str) -> str | None:
    """One that names another model is not for this one."""

    def words(name: str) -> str:
        return re.sub(r"mmproj|model|gguf|b?f(p?16|p?32)|q8_0|[^a-z0-9]", "", PurePosixPath(name).name.lower())

    def rank(name: str) -> tuple[int, bool, str]:
        return -len(words(name)), "16" not in name.lower().removesuffix(".gguf")[-4:], name

    projectors = [name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf")]
    return min((name for name in projectors if words(name) in words(model)), key=rank, default=None)


def open_projector(source: Path | str, file: GgufFile) -> GgufFile:
    """The `mmproj` file that lies beside a model's, or in its repository."""
    if isinstance(source, Path):
        folder, names = file.path.parent, {path.name for path in file.path.parent.iterdir()}
    else:
        repository = source.partition(":")[0]
        folder, names = _cached_files(repository)
        if _projector_among(names, file.path.name) is None:
            with refusing(source, "its mmproj file cannot be downloaded"):
                names = set(huggingface_hub.list_repo_files(repository))
                if chosen := _projector_among(names, file.path.name):
                    return GgufFile(Path(huggingface_hub.hf_hub_download(repository, chosen)))
    if (chosen := _projector_among(names, file.path.name)) is None:
        raise file.refusal("it has no vision tower: that is in an mmproj file, and none for this model lies beside it")
    return GgufFile(folder / chosen)
