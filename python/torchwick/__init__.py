"""PyTorch on any GPU, through WebGPU. Importing this package registers the `webgpu` device."""

import os
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from torchwick import _registration

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["load", "optimize"]

_Model = TypeVar("_Model", bound="PreTrainedModel")

_registration.register()


def optimize(model: _Model) -> _Model:
    """Moves a transformers causal LM to the device, makes its `generate()` fast, and returns it."""
    from torchwick._hf import loading

    loading.optimize(model)
    return model


def load(source: str | os.PathLike[str], dtype: torch.dtype | None = None) -> Any:
    """Loads and optimizes a causal LM from a hub name or a folder, in the checkpoint's dtype unless one is given."""
    from torchwick._hf import loading

    return loading.load(source, dtype)
