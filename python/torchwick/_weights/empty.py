"""A model without weights, to be filled a tensor at a time. It never needs the room of plain weights."""

from typing import Any

import torch
from torch import Tensor, nn

from torchwick._extension import native


def _compute_buffers(module: Any, owner: Any, device: torch.device | str) -> None:
    """A model inside another, such as a vision tower, knows its own modules."""
    # Placing other models needs no transformers.
    import transformers

    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in names:
        module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
    if names:
        owner._init_weights(module)
    for name in names:
        module._buffers[name] = module._buffers[name].to(device)
    for child in module.children():
        _compute_buffers(child, owner, device)


def empty_model(loader: Any, config: Any, dtype: torch.dtype | None, device: torch.device | str) -> Any:
    """What no checkpoint holds, such as RoPE's frequencies, is made on `device`."""
    with torch.device("meta"):
        model = loader.from_config(config, dtype=dtype)
    _compute_buffers(model, model, device)
    return model.eval()


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds."""
    buffers = {name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: each for name, each in (module._parameters | buffers).items() if each is not None}


def tensors_in(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight has only its first name."""
    names: dict[Tensor, str] = {}
    for path, module in model.named_modules():
        for name, tensor in own_tensors(module).items():
            names.setdefault(tensor, f"{path}.{name}".removeprefix("."))
    return {name: tensor for tensor, name in names.items()}


def shapes_in(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors_in(model).items()}


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    learns = native.block_format(tensor) is None
    setattr(module, last, nn.Parameter(tensor, requires_grad=learns) if last in module._parameters else tensor)
