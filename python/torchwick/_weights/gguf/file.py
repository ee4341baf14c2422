"""The keys and tensors of a GGUF file, with all its shards."""

import mmap
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchwick._weights.gguf.parsing import FLOATS as FLOATS
from torchwick._weights.gguf.parsing import Bytes, Shard, parse

SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_REQUIRED: Any = object()


def shard_names(name: str) -> list[str]:
    """All those of the model that a file of this name belongs to."""
    named = SHARD_NAME.fullmatch(name)
    if named is None or not int(named[2]):
        return [name]
    return [f"{named[1]}-{number:05}-of-{named[2]}.gguf" for number in range(1, int(named[2]) + 1)]


def _mapped(path: Path) -> Bytes:
    with path.open("rb") as file:
        # An empty file cannot be mapped.
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_decoded, value)]
    return value.decode() if isinstance(value, bytes) else value


class GgufFile:
    """Any shard stands for the whole. Tensors are mapped, not read, unless `contents_of` gets them in another way."""

    def __init__(self, path: Path, contents_of: Callable[[Path], Bytes] = _mapped) -> None:
        self.path, self._contents_of = path, contents_of
        self._values, self.tensors = given = self._read(path)
        # The shard of each tensor.
        self.paths = dict.fromkeys(self.tensors, path)
        if (count := self.value("split.count", int, 1)) > 1:
            self._add_other_shards(given, count)

    def _read(self, path: Path) -> Shard:
        try:
            contents = self._contents_of(path)
            if contents[:4] != b"GGUF":
                is_part = path.suffix in (".safetensors", ".bin", ".json")
                raise ValueError("it is not a GGUF file" + ("; name the checkpoint's folder" if is_part else ""))
            return parse(contents)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and path != self.path:
                raise self.refusal(f"its shard {path.name} is missing") from None
            raise OSError(f"cannot load {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise OSError(f"cannot load {path}: {error}") from None

    def _add_other_shards(self, given: Shard, count: int) -> None:
        names = shard_names(self.path.name)
        if len(names) != count:
            raise self.refusal(f"it is one of {count} shards, whose names must end like -00001-of-{count:05}.gguf")
        shards = [given if name == self.path.name else self._read(self.path.with_name(name)) for name in names]
        self._values, self.tensors = shards[0].values, {}
        for shard_name, shard in zip(names, shards, strict=True):
            if repeated := [name for name in shard.tensors if name in self.tensors]:
                raise self.refusal(f"two of its shards hold tensor {repeated[0]}")
            self.tensors |= shard.tensors
            self.paths |= dict.fromkeys(shard.tensors, self.path.with_name(shard_name))

    def bytes_of(self, name: str) -> Tensor:
        """Mapped. The last dimension has the bytes of one float, or one byte of a row's blocks."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(self.tensors[name].data).unsqueeze(-1).view(torch.uint8)

    def refusal(self, cause: str) -> OSError:
        return OSError(f"cannot load {self.path}: {cause}")

    def unsupported(self, key: str) -> OSError:
        value = str(self.value(key, object))
        return self.refusal(f"its {key} is {value[:60]}{'...' * (len(value) > 60)}, which is not supported")

    def keys_under(self, prefix: str) -> list[str]:
        """Without the prefix and its dot."""
        return [key.removeprefix(f"{prefix}.") for key in self._values if key.startswith(f"{prefix}.")]

    def value(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self._values:
            if default is _REQUIRED:
                raise self.refusal(f"its header lacks {key}")
            return default
        try:
            value = _decoded(self._values[key])
        except UnicodeError:
            raise self.refusal(f"its {key} is not UTF-8") from None
        if kind is int and isinstance(value, list):
            if not value or value != value[:1] * len(value):
                raise self.refusal(f"its {key} differs for each layer, which is not supported")
            value = value[0]
        if not isinstance(value, kind):
            raise self.refusal(f"its {key} is of type {type(value).__name__}, not {kind.__name__}")
        return value

    def number(self, key: str, kind: type, least: float, most: float, default: Any = _REQUIRED) -> Any:
        value = self.value(key, kind, default)
        if value is not None and not (isinstance(value, (int, float)) and least <= value <= most):
            raise self.refusal(f"its {key} is {value}, and must be from {least} to {most}")
        return value

    def expect(self, key: str, allowed: Iterable[Any]) -> None:
        """Refuses a key with any other value. It may be absent, or repeat an allowed value for each layer."""
        value, allowed = self.value(key, object, []), list(allowed)
        if not all(each in allowed for each in (value if isinstance(value, list) else [value])):
            raise self.unsupported(key)
