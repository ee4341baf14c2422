"""A checkpoint's safetensors files, read a tensor at a time, for what transformers' loader would drop or expand."""

import json
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from torchwick._weights.files import find_file


class Shards:
    """A shard is downloaded when its first tensor is read. `files` is empty if the weights are of another kind."""

    def __init__(self, source: Path | str) -> None:
        self._source = source
        self._open: tuple[str, Any] | None = None
        self.files: dict[str, str] = {}
        if index := find_file(source, SAFE_WEIGHTS_INDEX_NAME):
            self.files = json.loads(Path(index).read_bytes())["weight_map"]
        elif find_file(source, SAFE_WEIGHTS_NAME):
            self.files = dict.fromkeys(self._shard(SAFE_WEIGHTS_NAME).keys(), SAFE_WEIGHTS_NAME)

    def _shard(self, name: str) -> Any:
        if self._open is None or self._open[0] != name:
            path = find_file(self._source, name)
            if path is None:
                raise ValueError(f"its shard {name} is missing")
            self._open = name, safetensors.safe_open(path, "pt")
        return self._open[1]

    def read(self, name: str) -> Tensor | None:
        tensor: Tensor | None = self._shard(self.files[name]).get_tensor(name) if name in self.files else None
        return tensor
