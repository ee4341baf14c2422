"""Gets a model onto the device."""

import os
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from torchwick import _gguf, _quantized
from torchwick._extension import native
from torchwick._hf import generation, quantizing

Source = str | os.PathLike[str]


def _to_quantize(model: Any, block_type: str | None) -> dict[torch.nn.Parameter, str]:
    pending = {}
    for name, wanted in quantizing.block_types(model, block_type).items() if block_type else ():
        present = native.block_format(model.get_parameter(name))
        if present not in (None, wanted):
            raise ValueError(f"{name} is already quantised, as {present}")
        if present is None:
            pending[model.get_parameter(name)] = wanted
    return pending


def _move(model: Any, pending: dict[torch.nn.Parameter, str]) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    home, originals = tensors[0].device, {parameter: parameter.data for parameter in pending}
    try:
        for parameter, block_type in pending.items():
            parameter.data = _quantized.quantize(parameter, block_type)
        if any(tensor.device.type != "webgpu" for tensor in tensors):
            model.to("webgpu")
    except BaseException as error:
        for parameter, original in originals.items():
            parameter.data = original
        model.to(home)
        if not isinstance(error, torch.OutOfMemoryError):
            raise
        size = sum(tensor.nbytes for tensor in tensors) / 2**30
        raise torch.OutOfMemoryError(f"the model's {size:.1f} GiB do not fit on the device: {error}") from None
    for parameter in pending:
        parameter.requires_grad_(False)


def optimize(model: Any, quantize: str | None = None) -> None:
    if not isinstance(model, transformers.GenerationMixin) or not isinstance(model, torch.nn.Module):
        raise TypeError(f"optimize takes a transformers model that can generate, not a {type(model).__name__}")
    _move(model, _to_quantize(model, quantizing.block_type_named(quantize)))
    generation.enable(model)


def _from_pretrained(source: Source, dtype: torch.dtype | None, block_type: str | None) -> Any:
    options: dict[str, Any] = {"device_map": torch.empty(0, device="webgpu").device, "dtype": dtype or "auto"}
    if block_type:
        options["quantization_config"] = quantizing.WhileLoading(block_type)
    loader: Any = transformers.AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(source, output_loading_info=True, **options)
    except SafetensorError as error:
        raise OSError(f"the checkpoint of {source} is truncated or damaged ({error}); fetch it again") from None
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load {source}: {error}") from None
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise OSError(f"the checkpoint of {source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model


class Checkpoint:
    """A hub name, a folder or a GGUF file, whose header is read once for both the model and its tokenizer."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._file = _gguf.open_if_gguf(os.fspath(source))
        self.is_gguf = self._file is not None

    def model(self, dtype: torch.dtype | None, quantize: str | None) -> Any:
        block_type = quantizing.block_type_named(quantize)
        try:
            if self._file is None:
                model = _from_pretrained(self._source, dtype, block_type)
            else:
                model = _gguf.load_model(self._file, dtype, block_type)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{self._source} does not fit on the device: {error}") from None
        optimize(model)
        return model

    def tokenizer(self) -> Any:
        if self._file is None:
            return transformers.AutoTokenizer.from_pretrained(self._source)
        return _gguf.load_tokenizer(self._file)
