"""Reads the headers of a GGUF file and its shards, and refuses what they cannot back with bytes."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from torchwick._extension import native

# A file of plain weights gets the last of these dtypes that it has.
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = [*FLOATS, *(name for name in native.BLOCK_FORMATS if name in gguf.GGMLQuantizationType.__members__)]
# The reader makes Python objects for each. A vocabulary of 262,144 tokens with its merges takes a third of these.
_MOST_ARRAY_ITEMS = 2**22
SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_REQUIRED: Any = object()

# Fills a range of bytes of a file that has not been downloaded.
Fetch = Callable[[int, int], None]


class _CheckedReader(gguf.GGUFReader):
    """The library's reader trusts every size in the header."""

    def __init__(self, path: Path, fetch: Fetch | None) -> None:
        self._size, self._fetch = path.stat().st_size, fetch
        self._array_items = 0
        if fetch:
            fetch(0, 4)
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                is_part = path.suffix in (".safetensors", ".bin", ".json")
                raise ValueError("it is not a GGUF file" + ("; name the checkpoint's folder" if is_part else ""))
        super().__init__(path)

    def _check_end(self, end: int) -> None:
        if end > self._size:
            raise ValueError("it is truncated or damaged: its header reaches past its end")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("its byte order is not this machine's, which is not supported")
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        self._check_end(end)
        if self._fetch:
            self._fetch(int(offset), end)
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) == gguf.GGUFValueType.ARRAY:
            count = int(self._get(orig_offs + 4, np.uint64)[0])
            self._check_end(int(orig_offs) + count)
            self._array_items += count
            if self._array_items > _MOST_ARRAY_ITEMS:
                raise ValueError(f"its header's arrays hold more than the limit of {_MOST_ARRAY_ITEMS:,} items")
        return super()._get_field_parts(orig_offs, int(raw_type))

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
        spans = []
        for field in fields:
            sizes, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
            kind = names.get(number, f"number {number}")
            if kind not in _TYPES:
                supported = ", ".join(_TYPES)
                raise ValueError(f"tensor {field.name} has the block type {kind}; the supported ones are {supported}")
            elements, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(number)]
            if not 0 < len(sizes) <= 4 or 0 in sizes or sizes[0] % elements or offset % max(int(self.alignment), 4):
                raise ValueError(f"tensor {field.name} is damaged: {kind} cannot have shape {sizes[3::-1]} at {offset}")
            end = int(start_offs) + offset + math.prod(sizes) // elements * block_bytes
            if end > self._size:
                raise ValueError(f"it is truncated: tensor {field.name} ends at byte {end:,} of {self._size:,}")
            spans.append((int(start_offs) + offset, end, field.name))
        for (_, end, name), (start, _, following) in itertools.pairwise(sorted(spans)):
            if start < end:
                raise ValueError(f"it is damaged: tensors {name} and {following} overlap")
        # RoPE's tensors are settings too. No others are read with the header.
        for start, end, name in spans:
            if self._fetch and name.startswith("rope_"):
                self._fetch(start, end)
        self._fetch = None
        super()._build_tensors(int(start_offs), fields)


def _read(path: Path, fetch: Fetch | None) -> gguf.GGUFReader:
    try:
        return _CheckedReader(path, fetch)
    except OSError as error:
        raise OSError(f"cannot load {path}: {error.strerror}") from None
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise OSError(f"cannot load {path}: {error}") from None


class GgufFile:
    """Any shard stands for the whole. Tensors are mapped, not read."""

    def __init__(self, path: Path, fetchers: Mapping[Path, Fetch] | None = None) -> None:
        self.path, self._fetchers = path, fetchers or {}
        self._header = _read(path, self._fetchers.get(path))
        self.tensors = {tensor.name: tensor for tensor in self._header.tensors}
        if (count := self.value("split.count", int, 1)) > 1:
            self._add_other_shards(count)

    def _add_other_shards(self, count: int) -> None:
        named = SHARD_NAME.fullmatch(self.path.name)
        if named is None or int(named[2]) != count:
            raise self.refusal(f"it is one of {count} shards, whose names must end like -00001-of-{count:05}.gguf")
        given, self.tensors = self._header, {}
        for number in range(1, count + 1):
            path = self.path.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf")
            if not path.exists():
                raise self.refusal(f"its shard {path.name} is missing")
            shard = given if path == self.path else _read(path, self._fetchers.get(path))
            self._header = shard if number == 1 else self._header
            if repeated := [tensor.name for tensor in shard.tensors if tensor.name in self.tensors]:
                raise self.refusal(f"two of its shards hold tensor {repeated[0]}")
            self.tensors.update((tensor.name, tensor) for tensor in shard.tensors)

    def refusal(self, cause: str) -> OSError:
        return OSError(f"cannot load {self.path}: {cause}")

    def value(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        field = self._header.get_field(key)
        if field is None:
            if default is _REQUIRED:
                raise self.refusal(f"its header lacks {key}")
            return default
        try:
            value = field.contents()
        except UnicodeError:
            raise self.refusal(f"its {key} is not UTF-8") from None
        if kind is int and isinstance(value, list):
            raise self.refusal(f"its {key} is given for each layer, which is not supported")
        if not isinstance(value, kind):
            raise self.refusal(f"its {key} is of type {type(value).__name__}, not {kind.__name__}")
        return value

    def number(self, key: str, kind: type, least: float, most: float, default: Any = _REQUIRED) -> Any:
        value = self.value(key, kind, default)
        if value is not None and not (isinstance(value, (int, float)) and least <= value <= most):
            raise self.refusal(f"its {key} is {value}, and must be from {least} to {most}")
        return value
