"""sentence-transformers picks its device from a fixed list."""

from typing import Any

from torchwick._patches.accelerate import default_gpu
from torchwick._patches.tools import around, patches


@patches("sentence_transformers.util")
def _choose_the_gpu(utilities: Any) -> None:
    @around(utilities, "get_device_name")
    def get_device_name(original: Any) -> Any:
        gpu = default_gpu()
        return original() if gpu is None else str(gpu)
