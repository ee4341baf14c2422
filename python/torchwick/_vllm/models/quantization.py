"""`--quantization q8_0` and `q4_0`. A layer takes memory only once its weights have arrived, and is rounded at once."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from torchwick._extension import native
from torchwick._weights import quantized, quantizing


class _Rounding:
    asked: str
    path: str
    is_output_layer: bool

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        for weight in layer.parameters(recurse=False):
            if weight.dim() < 2 or native.block_format(weight) is not None:
                continue
            if block_type := quantizing.block_type_for(self.asked, self.path, weight.shape[-1], self.is_output_layer):
                weight.data = quantized.quantize(weight.data, block_type)


class _RoundingOnArrival(_Rounding):
    uses_meta_device = True

    def create_weights(self, layer: torch.nn.Module, *arguments: Any, **named: Any) -> None:
        with torch.device("meta"):
            super().create_weights(layer, *arguments, **named)  # type: ignore[misc]
        initialize_online_processing(layer)


class _Linear(_RoundingOnArrival, UnquantizedLinearMethod):
    pass


class _Experts(_RoundingOnArrival, UnquantizedFusedMoEMethod):
    pass


class _Embedding(_Rounding, UnquantizedEmbeddingMethod):
    def tie_weights(self, layer: torch.nn.Module, embed_tokens: Any) -> Any:
        embed_tokens.quant_method.is_output_layer = True
        return super().tie_weights(layer, embed_tokens)


class _Config(QuantizationConfig):
    block_type: ClassVar[str]

    @classmethod
    def get_name(cls) -> str:
        return cls.block_type.lower()

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Config":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method: _Rounding
        if isinstance(layer, RoutedExperts):
            method = _Experts(layer.moe_config)
        elif isinstance(layer, LinearBase):
            if quantizing.is_router(prefix):
                return UnquantizedLinearMethod()
            method = _Linear()
        elif isinstance(layer, VocabParallelEmbedding):
            method = _Embedding()
        else:
            return None
        method.asked, method.path, method.is_output_layer = self.block_type, prefix, isinstance(layer, ParallelLMHead)
        return method


class EightBits(_Config):
    block_type = "Q8_0"


class FourBits(_Config):
    block_type = "Q4_0"
