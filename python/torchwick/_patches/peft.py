"""PEFT takes quantised weights for the ordinary float tensors that they seem to be."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from torchwick import _presence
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


@patches("peft.tuners.lora.layer")
def _scale_between_the_factors(lora: Any) -> None:
    """PEFT scales the whole output, and casts the input for autocast to cast back. Each is a pass over its gradient."""

    @around(lora.Linear, "forward")
    def forward(original: Any, layer: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = not (args or kwargs or layer.disable_adapters or layer.merged or layer.lora_variant)
        if not (layer.training and is_plain and x.device.type == "webgpu" and not any(layer.lora_bias.values())):
            return original(layer, x, *args, **kwargs)
        result = layer.base_layer(x)
        dtype = result.dtype
        for name in layer.active_adapters:
            if name in layer.lora_A:
                first, second = layer.lora_A[name], layer.lora_B[name]
                rows = x if torch.is_autocast_enabled("webgpu") else layer._cast_input_dtype(x, first.weight.dtype)
                result = result + second(first(layer.lora_dropout[name](rows)) * layer.scaling[name])
        return result.to(dtype)


@patches("peft.tuners.lora.layer")
def _keep_the_factors_of_experts_apart(lora: Any) -> None:
    """PEFT adds their product to a copy of all the experts' weights, on every call."""
    if not hasattr(getattr(lora, "ParamWrapper", None), "get_delta_factors"):
        return
    from torchwick._hf import experts

    @around(lora.ParamWrapper, "forward")
    def forward(original: Any, layer: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_applied = not (layer.disable_adapters or layer.merged or "adapter_names" in kwargs)
        if not (is_applied and experts.takes_adapter(layer.get_base_layer(), layer.parameter_name, x)):
            return original(layer, x, *args, **kwargs)
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        own = [experts.LowRank(layer.parameter_name, *layer.get_delta_factors(name)) for name in names]
        # Each stack's wrapper lies around the last one's.
        return layer.base_layer(x, *args, **{**kwargs, "adapters": [*kwargs.get("adapters", ()), *own]})


def _expand_what_is_overwritten(module: torch.nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    from torchwick import _device
    from torchwick._weights import quantized

    for parameter in _quantized(
        each for name, each in module.named_parameters(recurse=False) if prefix + name in state_dict
    ):
        with _device.device(parameter.device):
            in_host = native.is_in_host_memory(parameter)
            parameter.data = quantized.empty(parameter.shape, parameter.dtype, in_host)


@patches("peft.utils.save_and_load")
def _let_adapters_replace_quantized_weights(loading: Any) -> None:
    """An adapter may hold weights of its base, such as the embeddings, and blocks cannot be written."""

    @around(loading, "set_peft_model_state_dict")
    def load(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                if _quantized(module.parameters(recurse=False)):
                    hooks.enter_context(module.register_load_state_dict_pre_hook(_expand_what_is_overwritten))
            return original(model, *args, **kwargs)


def _dense(indices: torch.Tensor, values: torch.Tensor, shape: Any) -> torch.Tensor:
    """The device has no sparse tensors."""
    return values.new_zeros(shape).index_put(tuple(indices.to(values.device, torch.long)), values, accumulate=True)


@patches("peft.tuners.shira.layer")
def _give_shira_dense_updates(shira: Any) -> None:
    @around(shira.Linear, "get_delta_weight")
    def delta(original: Any, layer: Any, adapter: str) -> Any:
        if (values := layer.shira_weight[adapter]).device.type != "webgpu":
            return original(layer, adapter)
        indices = layer.shira_indices[adapter] = layer.shira_indices[adapter].to(values.device)
        return _dense(indices, values * layer.scaling[adapter], (layer.out_features, layer.in_features))


@patches("peft.tuners.frod.layer")
def _give_frod_dense_factors(frod: Any) -> None:
    @around(frod.Linear, "_get_frod_tensors")
    def factors(original: Any, layer: Any, adapter: str, *, device: torch.device, dtype: torch.dtype) -> Any:
        if device.type != "webgpu":
            return original(layer, adapter, device=device, dtype=dtype)
        tables = layer.frod_U, layer.frod_V, layer.frod_lambda_s_values, layer.frod_lambda_l
        left, right, values, diagonal = (each[adapter].to(device, dtype) for each in tables)
        return left, right, _dense(layer.frod_s_indices[adapter], values, 2 * [len(diagonal)]), diagonal

    @around(frod.Linear, "_sparse_activation_mm")
    def multiply(original: Any, layer: Any, rows: torch.Tensor, factor: torch.Tensor) -> Any:
        return original(layer, rows, factor) if factor.is_sparse else rows @ factor.T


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


def save_recipe(model: Any, folder: Any) -> None:
    """Beside each adapter that has been saved. Those with other names than "default" have folders of their own."""
    from torchwick._weights import recipes
    from torchwick._weights.structure import without_peft

    for each in (Path(folder), *(Path(folder, name) for name in model.peft_config)):
        if (each / "adapter_config.json").is_file():
            recipes.save(without_peft(model), each)


@patches("peft.peft_model")
def _save_how_the_base_was_loaded(peft_model: Any) -> None:
    @around(peft_model.PeftModel, "save_pretrained")
    def save(original: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        original(model, save_directory, *args, **kwargs)
        if _presence.is_named():
            save_recipe(model, save_directory)
