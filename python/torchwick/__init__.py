"""PyTorch on any GPU, through WebGPU. Importing this package registers the `webgpu` device."""

import os
import sys
from typing import Any, TypeVar

import torch

from torchwick import _registration

__all__ = [
    "SlowLoopWarning",
    "enable_trainer",
    "export",
    "load",
    "load_processor",
    "load_tokenizer",
    "optimize",
    "save_gguf",
]

_Model = TypeVar("_Model")

_registration.register()
# After autoload this file runs a second time, and Python does not bind again the submodules that it already has.
globals().update(
    {name.split(".")[1]: each for name, each in list(sys.modules.items()) if name.rpartition(".")[0] == __name__}
)


class SlowLoopWarning(UserWarning):
    """An optimized model generates through transformers' own loop, for the reason given."""


def optimize(
    model: _Model, *, quantize: str | None = None, max_memory: int | str | None = None, cache_dtype: str | None = None
) -> _Model:
    """Moves any module, or a diffusers pipeline, to the device and makes it fast.

    A language model gets a fast `generate()`, and any other model's repeated blocks are compiled. `quantize` is "q8_0",
    "q6_k", "q4_k" or "q4_0". Weights take at most `max_memory` of the GPU, in bytes or as text such as "8GiB", and the
    rest go into host memory. The default is what is free, less room to work in. With `cache_dtype="q8_0"`, a causal
    LM's KV cache is in 8 bits.
    """
    from torchwick._weights import fitting, placement, structure

    module = structure.as_module(model)
    _check_cache_dtype(cache_dtype)
    if cache_dtype is not None:
        placement.generating_model(module, "cache_dtype")
    placement.optimize(module, quantize, fitting.budget_for(max_memory))
    _finish(module, cache_dtype)
    return model


def load(
    source: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    *,
    quantize: str | None = None,
    vision: bool = False,
    max_memory: int | str | None = None,
    cache_dtype: str | None = None,
    device_map: str | None = None,
) -> Any:
    """Loads and optimizes a causal LM or an encoder-decoder model, in the checkpoint's dtype unless one is given.

    `source` is a hub name, a folder, a GGUF file, a hub repository of GGUF files such as "owner/name:Q4_K_M", or a PEFT
    adapter for any of those. With `vision`, the model keeps its vision tower, and so takes images. With
    `device_map="auto"`, its layers are split over the GPUs, and `max_memory` is for each of them.
    """
    from torchwick._weights import fitting
    from torchwick._weights.checkpoint import Checkpoint

    _check_cache_dtype(cache_dtype)
    budget = fitting.budget_for(max_memory, device_map)
    model = Checkpoint(source, takes_encoder=cache_dtype is None).model(dtype, quantize, vision, budget)
    _finish(model, cache_dtype)
    return model


def _check_cache_dtype(cache_dtype: str | None) -> None:
    if cache_dtype is not None:
        from torchwick._hf import cache_dtype as caching

        caching.check(cache_dtype)


def _finish(model: torch.nn.Module, cache_dtype: str | None) -> None:
    """For a model that is on the device."""
    from torchwick._weights import structure

    if cache_dtype is not None:
        from torchwick._hf import generation

        generation.quantize_cache(model)
    if structure.is_causal_lm(inner := structure.without_peft(model)):
        from torchwick._training import layers, logits

        logits.defer_logits(inner)
        layers.compile_in_training(inner)
    if blocks := structure.blocks_to_compile(model):
        from torchwick._compiler.blocks import compile_each

        compile_each(blocks)
    for encoder in structure.encoders_in(model):
        from torchwick._hf.short_calls import replay_short_calls

        replay_short_calls(encoder)


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    """The tokenizer, with its chat template, of any source that `load` takes."""
    from torchwick._weights.checkpoint import Checkpoint

    return Checkpoint(source, for_model=False).tokenizer()


def load_processor(source: str | os.PathLike[str]) -> Any:
    """What turns images or sound into the inputs of a model from `load`."""
    from torchwick._weights.checkpoint import Checkpoint

    return Checkpoint(source).processor()


def save_gguf(
    model: torch.nn.Module, path: str | os.PathLike[str], *, tokenizer: Any = None, quantize: str | None = None
) -> None:
    """Writes a causal LM as one GGUF file, which llama.cpp and `load` open.

    Quantised weights keep their blocks, an adapter is merged, and `quantize` rounds the weights that are floats. The
    tokenizer is that of the model's source, unless one is given.
    """
    from torchwick._weights.gguf import writing

    writing.save(model, path, tokenizer, quantize)


def export(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_length: int = 4096,
    example_inputs: tuple[torch.Tensor, ...] | None = None,
) -> None:
    """Writes a static site that runs the model on the visitor's GPU, into a new or empty folder.

    A causal LM gets a chat page, for conversations of up to `max_length` tokens. Its tokenizer is that of its source,
    unless one is given. With `example_inputs`, any module is exported at those shapes. The model stays as it is.
    """
    from torchwick._export import site

    site.export(model, folder, tokenizer, max_length, example_inputs)


def enable_trainer() -> None:
    """Makes transformers' `Trainer` use the device, even beside another accelerator. Call it first."""
    from torchwick._patches import transformers

    transformers.enable_trainer()
