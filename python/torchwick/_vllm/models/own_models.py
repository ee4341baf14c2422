"""vLLM's own model classes, as the runner sees them."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.model import Extras
from torchwick._decoding.state import Shape
from torchwick._decoding.step import Step
from torchwick._vllm.models.served import Tensors


class _Model:
    def __init__(self, config: Any, module: Any, width: int) -> None:
        self._config, self.module, self.width = config, module, width
        self.relayed: Mapping[str, Tensor] = {}
        self.suppressed: list[int] = []
        self._layers = {each.layer_name: each for each in module.modules() if isinstance(each, AttentionLayerBase)}
        self.shapes: Mapping[Any, Shape] = {
            name: KVShape(layer.num_kv_heads, layer.head_size, layer.head_size_v, layer.dtype, layer.impl.window)
            for name, layer in self._layers.items()
            if layer.impl.is_causal
        }
        if len(self.shapes) < len(self._layers) and (self.shapes or config.model_config.runner_type != "pooling"):
            raise ValueError("attention that is chunked, bidirectional or has sinks is not supported on WebGPU")

    @contextlib.contextmanager
    def _stepping(self, step: Step, parts: Mapping[Any, Any]) -> Iterator[tuple[Tensor, Tensor]]:
        for name, part in parts.items():
            self._layers[name].kv_cache = part
        with override_forward_context(create_forward_context(step, self._config, slot_mapping={})):
            yield step.tokens.flatten(), step.positions.flatten()

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.compute_logits(hidden)
        return logits


class EagleHead(_Model):
    def forward(self, step: Step, parts: Mapping[Any, Any], extras: Extras, relayed: Tensors) -> Tensors:
        with self._stepping(step, parts) as (tokens, positions):
            hidden, features = self.module(tokens, positions, cast(Tensor, extras.features).flatten(0, 1))
        return {"hidden": hidden, "features": features}


class OwnModel(_Model):
    def __init__(self, config: Any) -> None:
        super().__init__(config, get_model(vllm_config=config), config.model_config.get_hidden_size())
        self._head: Any = None
        self._takes_types = "token_type_ids" in inspect.signature(self.module.forward).parameters
        if get_pp_group().world_size > 1:
            self.relayed = dict(
                self.module.make_empty_intermediate_tensors(1, config.model_config.dtype, "cpu").items()
            )

    def load_head(self) -> EagleHead:
        set_eagle3_aux_hidden_state_layers(self.module, self._config.speculative_config)
        self._head = load_eagle_model(self.module, self._config)
        return EagleHead(self._config, self._head, self._head.config.hidden_size)

    def forward(self, step: Step, parts: Mapping[Any, Any], extras: Extras, relayed: Tensors) -> Tensors:
        with self._stepping(step, parts) as (tokens, positions):
            types = {"token_type_ids": cast(Tensor, extras.types).flatten().long()} if self._takes_types else {}
            earlier = None if get_pp_group().is_first_rank else IntermediateTensors(dict(relayed))
            output = self.module(input_ids=tokens, positions=positions, intermediate_tensors=earlier, **types)
        if not get_pp_group().is_last_rank:
            return dict(output.items())
        if self._head is None:
            return {"hidden": output}
        hidden, auxiliary = output
        return {"hidden": hidden, "features": self._head.combine_hidden_states(torch.cat(auxiliary, dim=-1))}
