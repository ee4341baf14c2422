"""PEFT's LoRA adapters, several in one batch, beside the linear layers of a transformers model.

Each layer has the matrices of `--max-loras` adapters side by side. A token goes through all of them, and keeps only its
own adapter's part, so a plan does not depend on which adapters its tokens use.
"""

import contextlib
import json
import math
import re
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from vllm.lora.utils import get_adapter_absolute_path

from torchwick._weights.adapters import PLAIN_INITIALIZATIONS
from torchwick._weights.files import refusing

# These change more than the two matrices say. PEFT names each variant's setting in one of the first two ways.
_VARIANTS = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
# The first is honoured, and the others matter only to training or to an `init_lora_weights`.
_NOT_VARIANTS = re.compile(r"use_rslora|(runtime|megatron|loftq|eva|corda|astra|lora_ga)_config")
_MATRIX = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_(?P<side>[AB])\.weight")


def _plain_name(name: str) -> str:
    """An adapter fits a model whether or not either has the vision tower."""
    return name.replace("language_model.", "")


def _scale(settings: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
    return float([*alphas, settings["lora_alpha"]][0] / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def _matrices_in(folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """The two matrices for each layer, with the scale in the second."""
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    variants = filter(_VARIANTS.fullmatch, settings)
    unusual = [name for name in variants if settings[name] and not _NOT_VARIANTS.fullmatch(name)]
    unusual += ["peft_type"] * (settings.get("peft_type") != "LORA")
    unusual += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS)
    if unusual:
        raise ValueError(f"its {unusual[0]} of {settings.get(unusual[0])} is not supported on WebGPU")
    sides: dict[str, dict[str, Tensor]] = {}
    for name, values in safetensors.torch.load_file(folder / "adapter_model.safetensors").items():
        if (parts := _MATRIX.fullmatch(name)) is None:
            raise ValueError(f"its tensor {name} is not supported on WebGPU, where only linear layers are adapted")
        sides.setdefault(parts["layer"], {})[parts["side"]] = values.float()
    return {
        _plain_name(layer): (pair["A"], pair["B"] * _scale(settings, layer, len(pair["A"])))
        for layer, pair in sides.items()
    }


def _adaptable_layers(model: Any, endings: list[str] | None) -> dict[str, nn.Linear]:
    for name, module in list(model.named_modules()):
        # Such a layer of a GGUF model has two matrices in the place of one.
        if getattr(module, "keeps_file_order", False) and not isinstance(module, nn.Linear):
            model.set_submodule(name, module.as_linear())
    inner = set(model.get_decoder().modules())
    return {
        _plain_name(name): module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module in inner and (not endings or name.rpartition(".")[2] in endings)
    }


class Adapters:
    """Those that have been added stay on the host. Each of the device's *places* holds one that was used lately."""

    def __init__(self, model: Any, config: Any) -> None:
        self._rank, self._count, self._dtype = config.max_lora_rank, config.max_loras, config.lora_dtype
        self._layers, width = _adaptable_layers(model, config.target_modules), self._rank * self._count
        self._matrices = {
            layer: [
                torch.zeros(shape, dtype=self._dtype, device="webgpu")
                for shape in ((width, layer.in_features), (layer.out_features, width))
            ]
            for layer in self._layers.values()
        }
        self.added: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
        self._requests: dict[int, Any] = {}
        # By an adapter's number, with those that were used longest ago first. Places count from 1.
        self._places: OrderedDict[int, int] = OrderedDict()

    def add(self, request: Any) -> bool:
        """Returns whether it was read."""
        if request.lora_int_id in self.added and not request.load_inplace:
            return False
        self._read(request)
        self._places.pop(request.lora_int_id, None)
        return True

    def _read(self, request: Any) -> None:
        with refusing(f"the adapter {request.lora_path}", "it is damaged"):
            pairs = _matrices_in(Path(get_adapter_absolute_path(request.lora_path)))
            pairs = {name: (down.to(self._dtype), up.to(self._dtype)) for name, (down, up) in pairs.items()}
            for name, pair in pairs.items():
                self._check(name, *pair)
        self.added[request.lora_int_id], self._requests[request.lora_int_id] = pairs, request

    def remove(self, number: int) -> bool:
        """One that a waiting request still needs is read again."""
        self._places.pop(number, None)
        return self.added.pop(number, None) is not None

    def _check(self, name: str, down: Tensor, up: Tensor) -> None:
        if (layer := self._layers.get(name)) is None:
            raise ValueError(f"it adapts {name}, which is not among the linear layers of this model's text layers")
        if len(down) > self._rank:
            raise ValueError(f"its rank is {len(down)}, and --max-lora-rank is {self._rank}")
        if (down.shape[1:], up.shape) != ((layer.in_features,), (layer.out_features, len(down))):
            raise ValueError(f"it is for another model: its sizes for {name} differ")
        # Other adapters' tokens multiply it by 0.
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(f"its weights for {name} are not finite in {self._dtype}")

    def _upload(self, number: int, place: int) -> None:
        if number not in self.added:
            self._read(self._requests[number])
        own = slice((place - 1) * self._rank, place * self._rank)
        for name, layer in self._layers.items():
            downs, ups = (torch.zeros(size, self._rank) for size in (layer.in_features, layer.out_features))
            if pair := self.added[number].get(name):
                downs[:, : len(pair[0])], ups[:, : len(pair[0])] = pair[0].T, pair[1]
            self._matrices[layer][0][own], self._matrices[layer][1][:, own] = downs.T, ups

    def places_of(self, numbers: list[int]) -> list[int]:
        """For one step's adapters, of which the scheduler allows no more than there are places. 0 is none."""
        distinct = sorted(set(numbers) - {0})
        for number in filter(self._places.__contains__, distinct):
            self._places.move_to_end(number)
        for number in distinct:
            if number not in self._places:
                if len(self._places) == self._count:
                    self._places.popitem(last=False)
                self._places[number] = min(set(range(1, self._count + 1)) - set(self._places.values()))
                self._upload(number, self._places[number])
        return [self._places.get(number, 0) for number in numbers]

    @contextlib.contextmanager
    def applied(self, places: Tensor) -> Iterator[None]:
        """`places` has one for each token of a forward pass."""
        owners = torch.arange(self._rank * self._count, dtype=places.dtype, device=places.device) // self._rank + 1
        is_own = places.reshape(-1, 1) == owners

        def adapt(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            down, up = self._matrices[layer]
            narrow = (inputs[0].flatten(0, -2).to(self._dtype) @ down.T).where(is_own, 0)
            return output + (narrow @ up.T).view_as(output).to(output.dtype)

        with contextlib.ExitStack() as hooks:
            for layer in self._layers.values():
                hooks.enter_context(layer.register_forward_hook(adapt))
            yield
