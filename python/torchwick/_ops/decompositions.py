"""Rare ops that run on the device as PyTorch's own decompositions into commoner ones."""

import torch
from torch._decomp import decomposition_table

_OPS = [
    "_addmm_activation",
    "_batch_norm_with_update",
    "_prelu_kernel_backward",
    "batch_norm_backward",
    "channel_shuffle",
    "col2im",
    "glu",
    "glu_backward",
    "im2col",
    "isin.Scalar_Tensor",
    "isin.Tensor_Scalar",
    "linalg_cross",
    "logit_backward",
    "max_unpool2d",
    "max_unpool3d",
    "multi_margin_loss",
    "renorm",
    "trace",
    "tril_indices",
    "unfold_backward",
]

_library = torch.library.Library("aten", "IMPL", "PrivateUse1")


def register() -> None:
    for name in _OPS:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        _library.impl(op, decomposition_table[op])
