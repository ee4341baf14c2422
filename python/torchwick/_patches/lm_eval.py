"""lm-eval silently takes the CPU in place of a device that is not on its list."""

import inspect
from typing import Any

import torch

from torchwick._patches.tools import around, patches


@patches("lm_eval.models.huggingface")
def _evaluate_on_the_device(huggingface: Any) -> None:
    @around(huggingface.HFLM, "__init__")
    def note_device(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        device = inspect.signature(original).bind_partial(model, *args, **kwargs).arguments.get("device")
        model._webgpu_device = torch.device(device) if device and str(device).startswith("webgpu") else None
        original(model, *args, **kwargs)

    # This is its first step after choosing a device.
    @around(huggingface.HFLM, "_get_config")
    def restore_device(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        model._device = getattr(model, "_webgpu_device", None) or model._device
        return original(model, *args, **kwargs)
