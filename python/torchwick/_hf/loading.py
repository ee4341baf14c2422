"""Gets a model onto the device."""

import os
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from torchwick._hf import generation


def optimize(model: Any) -> None:
    if not isinstance(model, transformers.GenerationMixin) or not isinstance(model, torch.nn.Module):
        raise TypeError(f"optimize takes a transformers model that can generate, not a {type(model).__name__}")
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.device.type != "webgpu" for tensor in tensors):
        home = tensors[0].device
        try:
            model.to("webgpu")
        except torch.OutOfMemoryError as error:
            model.to(home)
            size = sum(tensor.nbytes for tensor in tensors) / 2**30
            raise torch.OutOfMemoryError(f"the model's {size:.1f} GiB do not fit on the device: {error}") from None
    generation.enable(model)


def load(source: str | os.PathLike[str], dtype: torch.dtype | None) -> Any:
    device = torch.empty(0, device="webgpu").device
    loader: Any = transformers.AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(
            source, dtype=dtype or "auto", device_map=device, output_loading_info=True
        )
    except SafetensorError as error:
        raise OSError(f"the checkpoint of {source} is truncated or damaged ({error}); fetch it again") from None
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load {source}: {error}") from None
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"{source} does not fit on the device: {error}") from None
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise OSError(f"the checkpoint of {source} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    optimize(model)
    return model
