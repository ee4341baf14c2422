"""The tensors in a checkpoint's folder, read one at a time."""

import json
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers import modeling_utils, utils

from torchwick._weights.locating import Extent

# In transformers' order of preference.
WEIGHT_FILES = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


def first_file(folder: Path, names: tuple[str, ...] = WEIGHT_FILES) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def weight_map(index: Path) -> dict[str, str]:
    """The shard of each tensor."""
    return dict(json.loads(index.read_bytes())["weight_map"])


def _offsets_in(path: Path) -> dict[str, int]:
    """Of each tensor that lies whole in the file."""
    if path.suffix != ".safetensors":
        # Such tensors have no contents, and their storages say where those are.
        tensors = torch.load(path, map_location="meta", weights_only=True)
        starts = {name: getattr(each.untyped_storage(), "_checkpoint_offset", None) for name, each in tensors.items()}
        return {name: at + tensors[name].storage_offset() * tensors[name].itemsize for name, at in starts.items() if at}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: file.tell() + each["data_offsets"][0] for name, each in header.items() if name != "__metadata__"}


class Shards:
    """A tensor is mapped from its file, so reading it costs nothing until its values are used."""

    def __init__(self, folder: Path | str) -> None:
        self._folder = Path(folder)
        self._open: tuple[str, Any] | None = None
        self._offsets: dict[str, dict[str, int]] = {}
        self.files: dict[str, str] = {}
        if (first := first_file(self._folder)) and first.suffix == ".json":
            self.files = weight_map(first)
        elif first:
            self.files = dict.fromkeys(self._shard(first.name).keys(), first.name)

    def _shard(self, name: str) -> Any:
        if self._open is None or self._open[0] != name:
            if not (path := self._folder / name).is_file():
                raise ValueError(f"its shard {name} is missing")
            is_safe = path.suffix == ".safetensors"
            self._open = name, safetensors.safe_open(path, "pt") if is_safe else modeling_utils.load_state_dict(path)
        return self._open[1]

    def __getitem__(self, name: str) -> Tensor:
        shard = self._shard(self.files[name])
        tensor: Tensor = shard[name] if isinstance(shard, dict) else shard.get_tensor(name)
        return tensor

    def read(self, name: str) -> Tensor | None:
        return self[name] if name in self.files else None

    def extent(self, name: str) -> Extent | None:
        if name not in self.files:
            return None
        shard, tensor = self.files[name], self[name]
        if shard not in self._offsets:
            self._offsets[shard] = _offsets_in(self._folder / shard)
        offset = self._offsets[shard].get(name)
        return None if offset is None else Extent(self._folder / shard, offset, tensor.nbytes, tensor.dtype)
