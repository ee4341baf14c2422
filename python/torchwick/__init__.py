"""PyTorch on any GPU, through WebGPU. Importing this package registers the `webgpu` device."""

import os
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from torchwick import _registration

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["enable_trainer", "load", "load_tokenizer", "optimize"]

_Model = TypeVar("_Model", bound="PreTrainedModel")

_registration.register()


def optimize(model: _Model, *, quantize: str | None = None) -> _Model:
    """Moves a transformers causal LM to the device, makes its `generate()` fast, and returns it.

    `quantize` is "q8_0" or "q4_0".
    """
    from torchwick._hf import loading

    loading.optimize(model, quantize)
    return model


def load(source: str | os.PathLike[str], dtype: torch.dtype | None = None, *, quantize: str | None = None) -> Any:
    """Loads and optimizes a causal LM, in the checkpoint's dtype unless one is given.

    `source` is a hub name, a folder, a GGUF file, or a hub repository of GGUF files such as "owner/name:Q4_K_M".
    """
    from torchwick._hf import loading

    return loading.Checkpoint(source).model(dtype, quantize)


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    """The tokenizer, with its chat template, of any source that `load` takes."""
    from torchwick._hf import loading

    return loading.Checkpoint(source).tokenizer()


def enable_trainer() -> None:
    """Makes transformers' `Trainer` use the device, unless it is given `use_cpu`. Call it first."""
    from torchwick._hf import training

    training.enable_trainer()
