"""safetensors refuses any device that is not on its list, so tensors for ours are read on the CPU and then moved."""

from typing import Any

import torch

from torchwick import _presence
from torchwick._patches.tools import patches, replace


class _Moving:
    """Stands for an open file, or for a slice of one of its tensors."""

    def __init__(self, inner: Any, device: torch.device) -> None:
        self._inner = inner
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> "_Moving":
        self._inner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)

    def __getitem__(self, index: Any) -> Any:
        return self._inner[index].to(self._device)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._inner.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._inner.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._inner.offset_keys()}


def _is_ours(device: Any) -> bool:
    """To safetensors a number means CUDA, and to its callers torch's accelerator."""
    if isinstance(device, int):
        return _presence.is_named() and not torch.cuda.is_available()
    return str(device).startswith("webgpu")


@patches("safetensors")
def _open_files_for_the_device(safetensors: Any) -> None:
    original = safetensors.safe_open

    class StandsForOriginal(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, (original, _Moving))

    # A class, because other libraries use it in annotations and in isinstance.
    class safe_open(metaclass=StandsForOriginal):
        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if framework in ("pt", "torch", "pytorch") and _is_ours(device):
                return _Moving(original(filename, framework, **options), torch.device(device))
            return original(filename, framework, device, **options)

    replace(safetensors, "safe_open", safe_open)
