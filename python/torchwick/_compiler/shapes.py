"""The shapes of attention's gradients, which older versions of torch cannot trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _attention_gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Any, wanted: Sequence[bool], *_: Any, **__: Any
) -> tuple[Tensor | None, ...]:
    to_bias = torch.empty_like(bias) if bias is not None and wanted[3] else None
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), to_bias


def register() -> None:
    name = "aten::_scaled_dot_product_fused_attention_overrideable_backward"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        torch.library.register_fake(name, _attention_gradients)
