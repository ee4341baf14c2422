"""vLLM's attention layers, on the device's attention kernels."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from torchwick._decoding.kv_cache import KVCache
from torchwick._decoding.step import Step
from torchwick._extension import native


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        others.update(alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None)
        self.is_causal = attn_type == AttentionType.DECODER
        is_plain_encoder = attn_type == AttentionType.ENCODER_ONLY and not sliding_window
        others.update(kv_sharing=kv_sharing_target_layer_name)
        others["an encoder's window or keys"] = None if self.is_causal or is_plain_encoder else attn_type
        if given := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"attention with {given[0]} is not supported on WebGPU")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.window = scale, kv_cache_dtype, sliding_window

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: KVCache,
        attn_metadata: Step,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        query, key, value = (
            torch.unflatten(each, 0, attn_metadata.tokens.shape).transpose(1, 2) for each in (query, key, value)
        )
        scoring = native.Scoring(self.scale)
        if self.is_causal:
            attended = kv_cache.attend(attn_metadata, query, (key, value), scoring)
        else:
            attended = native.attend_between(query, key, value, *attn_metadata.slots.visible(None), scoring)
        return output.copy_(attended.transpose(1, 2).flatten(0, 1))


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.float16, torch.bfloat16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        """Only layers that change the mask ask for this, and our passes would ignore what they build."""
        raise ValueError("attention that is chunked, bidirectional or has sinks is not supported on WebGPU")


class EncoderBackend(Backend):
    @staticmethod
    def get_builder_cls() -> type:
        """vLLM derives one that makes the mask bidirectional, as our passes do for a model without a cache."""
        return object
