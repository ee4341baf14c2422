"""PEFT takes quantised weights for the ordinary float tensors that they seem to be."""

from typing import Any

import torch

from torchwick._extension import native
from torchwick._patches.tools import around, patches


def _quantized(parameters: Any) -> list[torch.nn.Parameter]:
    return [parameter for parameter in parameters if native.block_format(parameter)]


@patches("peft.tuners.tuners_utils")
def _expand_weights_before_a_merge(tuners: Any) -> None:
    """Blocks cannot be written, and rounding the sum to new ones would lose much of the adapter."""

    # Every kind of layer calls this first.
    @around(tuners, "check_adapters_to_merge")
    def adapters_to_merge(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        adapters = original(module, *args, **kwargs)
        for parameter in _quantized(module.get_base_layer().parameters()) if adapters else ():
            parameter.data = parameter.data.clone()
        return adapters


@patches("peft.tuners.tuners_utils")
def _give_adapters_ordinary_layers(tuners: Any) -> None:
    """A few layers of a GGUF model keep the file's order of weights, which an adapter would take for transformers'."""

    @around(tuners.BaseTuner, "inject_adapter")
    def inject(original: Any, tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        for name, module in list(model.named_modules()):
            if getattr(type(module), "keeps_file_order", False):
                model.set_submodule(name, module.as_linear())
        return original(tuner, model, *args, **kwargs)


@patches("peft.utils.other")
def _keep_weights_quantized_for_training(utilities: Any) -> None:
    """It converts every 16-bit parameter to f32 but bitsandbytes', and turns on checkpointing only for those."""

    @around(utilities, "prepare_model_for_kbit_training")
    def prepare(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        quantized = _quantized(model.parameters())
        if not quantized:
            return original(model, *args, **kwargs)
        for parameter in quantized:
            parameter.data = native.with_decoded_dtype(parameter.data, torch.float32)
        model.is_loaded_in_4bit = True
        try:
            return original(model, *args, **kwargs)
        finally:
            del model.is_loaded_in_4bit
