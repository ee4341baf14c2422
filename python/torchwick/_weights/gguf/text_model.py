"""A model as a GGUF file has it: without a vision tower, and with its active adapters merged."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchwick._extension import native
from torchwick._weights.adapter_layers import is_adapter_layer, settle_adapters
from torchwick._weights.empty import empty_model, own_tensors
from torchwick._weights.gguf import merging
from torchwick._weights.gguf.modules import StandIn
from torchwick._weights.pretrained import loader_for
from torchwick._weights.tables import HostTable

_PROBED_TOKENS = 8


def _is_rounding_of(own: Tensor, exact: Tensor) -> bool:
    """`model.half()` also rounds what the config implies, such as RoPE's frequencies. A file has the exact ones."""
    coarsest, smallest = torch.finfo(torch.bfloat16).eps / 2, 2**-24
    return own.shape == exact.shape and torch.allclose(own.cpu().float(), exact.cpu().float(), coarsest, smallest)


def _holders(name: str, module: Any, resolve: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
    yield name, (module := resolve(module))
    for child_name, child in () if is_adapter_layer(module) else module.named_children():
        yield from _holders(f"{name}.{child_name}", child, resolve)


def _tensors_of(modules: dict[str, Any]) -> dict[str, Tensor]:
    """As they are before any merge."""
    return {
        f"{path}.{name}": tensor
        for path, module in modules.items()
        for name, tensor in own_tensors(merging.without_adapters(module)).items()
    }


class TextModel:
    """Its names are those of the plain causal LM."""

    def __init__(self, model: Any, repeats_embedding: bool = False) -> None:
        """With `repeats_embedding`, an output layer that is the embedding counts as a tensor of its own."""
        settle_adapters(model)
        self.model, self.config = model, model.config.get_text_config()
        self.modules = self._modules(merging.in_use)
        with merging.recording_calls(filter(is_adapter_layer, self.modules.values())) as calls:
            self.logits = self.some_logits(model)
        # A model may read a layer's weight and never call the layer. Its adapter then does nothing.
        self._calls = {path: calls[module] for path, module in self.modules.items() if module in calls}
        self._plain = _tensors_of(self.modules)
        output = self._plain["lm_head.weight"]
        tied = {name.removesuffix(".weight") for name, tensor in self._plain.items() if tensor is output}
        # An adapter for one of two tied layers leaves the other as it was.
        if len(tied) > 1 and not self._calls.keys() & tied and not repeats_embedding:
            del self._plain["lm_head.weight"]
        self.shapes = {name: list(tensor.shape) for name, tensor in self._plain.items()}
        self._merged = functools.lru_cache(maxsize=1)(
            lambda path: merging.merged(path, self.modules[path], self._calls[path])
        )

    def host_tables(self) -> dict[str, HostTable]:
        """By the names that their weights would have."""
        return {f"{path}.weight": each for path, each in self.modules.items() if isinstance(each, HostTable)}

    def _modules(self, resolve: Callable[[Any], Any]) -> dict[str, Any]:
        decoder, output = self.model.get_decoder(), self.model.get_output_embeddings()
        return dict([*_holders("model", decoder, resolve), ("lm_head", resolve(output))])

    def block_format(self, name: str) -> str | None:
        """A merge gives floats."""
        return None if name.rpartition(".")[0] in self._calls else native.block_format(self._plain[name])

    def base_format(self, name: str) -> str | None:
        return native.block_format(self._plain[name])

    def tensor(self, name: str) -> Tensor:
        path, _, last = name.rpartition(".")
        if path not in self._calls:
            return self._plain[name]
        tensor: Tensor = getattr(self._merged(path), last)
        return tensor

    def by_own_names(self, by_models_names: dict[str, str]) -> dict[str, str]:
        """An adapter's copy of a module gets the values of the original."""
        by_tensor = {self.model.get_parameter(name): value for name, value in by_models_names.items()}
        originals = _tensors_of(self._modules(merging.without_adapters))
        return {name: by_tensor[tensor] for name, tensor in originals.items() if tensor in by_tensor}

    def twin(self, config: Any) -> Any:
        """Another config's model, with these very weights."""
        # That choice is no part of a file, and decides whether Gemma 2 caps its scores.
        config._attn_implementation = self.config._attn_implementation
        twin = empty_model(loader_for(config, vision=False), config, self.model.dtype, self.model.device)
        for path, module in self.modules.items():
            if is_adapter_layer(module) or isinstance(module, (StandIn, HostTable)):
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
