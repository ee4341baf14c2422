"""A model as a GGUF file has it: without a vision tower, and with any adapter merged."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torchwick._extension import native
from torchwick._weights.empty import empty_model, own_tensors
from torchwick._weights.gguf.modules import StandIn
from torchwick._weights.placement import generating_model

_PROBED_TOKENS = 8


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "adapter_layer_names")


def _without_adapter(module: Any) -> Any:
    while _is_adapted(module):
        module = module.base_layer if hasattr(module, "base_layer") else module.original_module
    return module


def _merged(module: Any) -> Any:
    """PEFT merges in place, so this is a copy."""
    module = copy.deepcopy(module)
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    module.merge()
    return module.get_base_layer()


def _is_rounding_of(own: Tensor, exact: Tensor) -> bool:
    """`model.half()` also rounds what the config implies, such as RoPE's frequencies. A file has the exact ones."""
    coarsest, smallest = torch.finfo(torch.bfloat16).eps / 2, 2**-24
    return own.shape == exact.shape and torch.allclose(own.cpu().float(), exact.cpu().float(), coarsest, smallest)


def _holders(name: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield name, module
    for child_name, child in () if _is_adapted(module) else module.named_children():
        yield from _holders(f"{name}.{child_name}", child)


class TextModel:
    """Its names are those of the plain causal LM."""

    def __init__(self, model: Any) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("a learned prompt cannot be merged into a model, so a GGUF file cannot hold it")
        self.model = generating_model(model, "save_gguf")
        self.config = self.model.config.get_text_config()
        self._output = self.model.get_output_embeddings()
        self.modules = dict([*_holders("model", self.model.get_decoder()), ("lm_head", self._output)])
        self._plain = {
            f"{path}.{name}": tensor
            for path, module in self.modules.items()
            for name, tensor in own_tensors(_without_adapter(module)).items()
        }
        if self._output.weight is self.model.get_input_embeddings().weight and not _is_adapted(self._output):
            del self._plain["lm_head.weight"]
        self.shapes = {name: list(tensor.shape) for name, tensor in self._plain.items()}
        self._merged = functools.lru_cache(maxsize=1)(_merged)

    def _module_of(self, name: str) -> Any:
        return self.modules[name.rpartition(".")[0]]

    def block_format(self, name: str) -> str | None:
        """A merge gives floats."""
        return None if _is_adapted(self._module_of(name)) else native.block_format(self._plain[name])

    def tensor(self, name: str) -> Tensor:
        module = self._module_of(name)
        tensor: Tensor = (
            getattr(self._merged(module), name.rpartition(".")[2]) if _is_adapted(module) else self._plain[name]
        )
        return tensor

    def by_own_names(self, by_models_names: dict[str, str]) -> dict[str, str]:
        by_tensor = {self.model.get_parameter(name): value for name, value in by_models_names.items()}
        return {name: by_tensor[tensor] for name, tensor in self._plain.items() if tensor in by_tensor}

    def twin(self, config: Any) -> Any:
        """Another config's model, with these very weights."""
        twin = empty_model(transformers.AutoModelForCausalLM, config, self.model.dtype, self.model.device)
        for path, module in self.modules.items():
            if _is_adapted(module) or isinstance(module, StandIn):
                twin.set_submodule(path, module)
            else:
                for name, tensor in own_tensors(module).items():
                    setattr(twin.get_submodule(path), name, tensor)
        for full_name, exact in twin.named_buffers():
            path, _, name = full_name.rpartition(".")
            if (own := getattr(self.modules.get(path), name, None)) is not None and _is_rounding_of(own, exact):
                setattr(twin.get_submodule(path), name, own)
        return twin

    def some_logits(self, model: Any) -> Tensor:
        """At positions from all of the context."""
        places = torch.linspace(0, 1, _PROBED_TOKENS, device="cpu")[None]
        tokens, positions = (
            (places * (size - 1)).long().to(self.model.device)
            for size in (self.config.vocab_size // 2, self.config.max_position_embeddings)
        )
        training = {module: module.training for module in model.modules()}
        try:
            with torch.no_grad():
                inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": positions, "use_cache": False}
                logits: Tensor = model.eval()(input_ids=tokens, **inputs).logits
        finally:
            for module, was_training in training.items():
                module.training = was_training
        return logits.cpu().float()
