"""Makes each weight as transformers' loader reads it: unpacked or quantised, on its GPU or in host memory.

The loader's hook for that is a quantiser. Ours leaves no trace in the model, which saves as an ordinary checkpoint.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchwick import _device
from torchwick._extension import native
from torchwick._weights import quantizing
from torchwick._weights.fitting import Place
from torchwick._weights.stored import Stored

_METHOD = "torchwick"


class _Stop(BaseException):
    """Carries its cause past the loader, which would go on after an `Exception` and only say that one occurred."""


@register_quantization_config(_METHOD)
class Arrivals(QuantizationConfigMixin):
    """`block_types` are for the weights that are stored as floats. A tied weight has a place under its first name."""

    def __init__(self, stored: Stored, block_types: Mapping[str, str], places: Mapping[str, Place]) -> None:
        self.quant_method: Any = _METHOD
        self.stored, self.block_types, self.places = stored, block_types, places

    def __deepcopy__(self, _: Any) -> "Arrivals":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def load(self, from_pretrained: Callable[..., Any]) -> Any:
        try:
            # The model is on the CPU at first, for which transformers would fetch kernels.
            return from_pretrained(quantization_config=self, use_kernels=False)
        except _Stop as stop:
            raise stop.args[0] from None

    def make(self, model: Any, name: str, values: Tensor) -> Tensor:
        place = self.places.get(name) or self.places[model.all_tied_weights_keys[name]]

        def read() -> Tensor:
            if name in self.stored.packed:
                return self.stored.tensor(name, None, values.dtype, place.in_host)
            return quantizing.place(model, name, self.block_types.get(name), values, in_host=place.in_host)

        with _device.device(place.device):
            return place.keep(read)


def _check_shape(name: str, tensor: Tensor, expected: torch.Size) -> None:
    """transformers checks none when there is a quantiser."""
    if tensor.shape != expected:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and its config asks for {list(expected)}")


class _Make(ConversionOps):
    def __init__(self, make: Callable[[str, Tensor], Tensor]) -> None:
        self._make = make

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return {
                name: self._make(name, each[0] if type(each) is list else each) for name, each in input_dict.items()
            }
        except Exception as error:
            raise _Stop(error) from None


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Arrivals

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        arrivals, ties = self.quantization_config, model.all_tied_weights_keys
        for target in [name for name in ties if arrivals.places.keys() >= {name, ties[name]}]:
            del ties[target]
        self._model, self._shapes = model, {name: each.shape for name, each in model.state_dict().items()}
        # The others wait on the CPU: transformers compares tied weights, and would give any other dtype the model's.
        matrices = {name for name, each in model.named_parameters() if each.dim() > 1 and each.dtype == model.dtype}
        self._early = (matrices & arrivals.places.keys()) - {*ties, *ties.values()} | arrivals.stored.packed

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._early

    def _parameter(self, name: str, values: Tensor) -> Tensor:
        if name not in self._early:
            return values
        _check_shape(name, values, self._shapes[name])
        tensor = self.quantization_config.make(self._model, name, values)
        return torch.nn.Parameter(tensor, requires_grad=native.block_format(tensor) is None)

    def get_quantize_ops(self) -> ConversionOps:
        return _Make(self._parameter)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        # `save_pretrained` undoes these renamings.
        conversions = vars(model).get("_weight_conversions")
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call, unused-ignore]
        model._weight_conversions = conversions
        for name, tensor in model.state_dict().items():
            _check_shape(name, tensor, self._shapes[name])
        for name, parameter in model.named_parameters():
            if parameter.device.type == "cpu" and name in self.quantization_config.places:
                parameter.data = self.quantization_config.make(model, name, parameter.data)
                parameter.requires_grad_(parameter.requires_grad and native.block_format(parameter) is None)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
