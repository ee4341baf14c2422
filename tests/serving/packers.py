"""Packs weights with vLLM's own functions."""

import torch
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

from tests.support.helpers import assert_same


def rounded(weight, group):
    """The weight, its levels, scales and zeros, each with a row for each input or group."""
    values, levels, scales, zeros = quant_utils.quantize_weights(weight.T.half(), scalar_types.uint4, group, True)
    exact = (levels - zeros.repeat_interleave(group, 0)) * scales.float().repeat_interleave(group, 0)
    assert_same(exact.half(), values)
    return exact.T, levels, scales, zeros


def packer(method, group):
    def pack(weight):
        _, levels, scales, zeros = rounded(weight, group)
        if method == "awq":
            words = [quant_utils.awq_pack(each, 4, *each.shape) for each in (levels, zeros)]
            return {"qweight": words[0], "qzeros": words[1], "scales": scales}
        return {
            "qweight": quant_utils.gptq_pack(levels, 4, *levels.shape),
            "qzeros": quant_utils.pack_cols((zeros - 1) % 16, 4, *zeros.shape),
            "scales": scales,
            "g_idx": torch.arange(len(levels), dtype=torch.int32) // group,
        }

    return pack
